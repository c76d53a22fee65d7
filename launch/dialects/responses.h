#pragma once

// OpenAI's Responses API.

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "launch/dialects/response_store.h"
#include "launch/openai/dialect.h"

namespace lockstep::dialects {

openai::Dialect responses_dialect(Shelf shelf);

/// The replies to GET and DELETE of /v1/responses/{id}. They throw a 404.
std::string get_response(const Shelf& shelf, const std::string& id);
std::string delete_response(const Shelf& shelf, const std::string& id);

/// What the client calls a tool that the model knows as a plain function.
struct ToolOrigin {
  std::string space;  ///< Its namespace, if it has one.
  std::string name;
  bool custom = false;  ///< It takes one text, which the model writes as the argument `input`.
};

/// What a response needs to know of its request.
struct ResponseSetting {
  std::string id;
  std::string echo;  ///< The members that repeat the request, as JSON with no braces.
  std::map<std::string, ToolOrigin> tools;  ///< By the name that the model knows.
  Shelf shelf;                              ///< Where to keep it, if anywhere.
  std::string history;                      ///< To be kept with it.
};

std::unique_ptr<openai::Writer> responses_writer(const openai::ParsedRequest& request,
                                                 ResponseSetting setting);

/// The response that an output item with this id would be part of.
std::string response_of_item(std::string_view item_id);

}  // namespace lockstep::dialects
