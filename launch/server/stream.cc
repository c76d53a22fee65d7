#include "launch/server/stream.h"

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <string>
#include <string_view>
#include <tuple>

#include "core/fail.h"
#include "core/json.h"

namespace lockstep {

namespace asio = boost::asio;
namespace ssl = asio::ssl;
using asio::awaitable;
using asio::ip::tcp;

struct TlsContext : ssl::context {
  TlsContext() : ssl::context(tls_server) {}
};

struct Stream::Tls : ssl::stream<tcp::socket&> {
  using stream::stream;
};

namespace {

/// Gives a file's text to `use`. `wanted` says what it must hold.
void use_pem(std::string_view flag, const std::string& file, std::string_view wanted,
             const std::function<void(asio::const_buffer)>& use) {
  try {
    const std::string text = read_text_file(file);
    use(asio::buffer(text));
  } catch (const Error& error) {
    reject("{}: {}", flag, error.what());
  } catch (const boost::system::system_error& error) {
    reject("{} {} cannot be used: {}; it must hold {}, as PEM", flag, file, error.code().message(),
           wanted);
  }
}

void load_identity(const TlsOptions& options, TlsContext& context) {
  use_pem("--ssl-certfile", *options.certfile, "the server's certificate and then its issuers'",
          [&](asio::const_buffer pem) { context.use_certificate_chain(pem); });
  // OpenSSL would otherwise ask for a passphrase at the terminal.
  context.set_password_callback([](size_t, auto) { return std::string(); });
  const std::string_view flag = options.keyfile ? "--ssl-keyfile" : "with no --ssl-keyfile,";
  const std::string file = options.keyfile.value_or(*options.certfile);
  use_pem(flag, file, "the certificate's private key, with no passphrase",
          [&](asio::const_buffer pem) { context.use_private_key(pem, ssl::context::pem); });
  if (SSL_CTX_check_private_key(context.native_handle()) != 1) {
    reject("{} {} is not the key of --ssl-certfile {}", flag, file, *options.certfile);
  }
}

void check_clients(const TlsOptions& options, TlsContext& context) {
  if (options.cert_reqs < 0 || options.cert_reqs > 2) {
    reject("--ssl-cert-reqs is {}; use 0 (none), 1 (optional) or 2 (required)", options.cert_reqs);
  }
  if (options.ca_certs) {
    use_pem("--ssl-ca-certs", *options.ca_certs, "certificates",
            [&](asio::const_buffer pem) { context.add_certificate_authority(pem); });
  }
  if (options.cert_reqs == 0) return;
  if (!options.ca_certs) reject("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against");
  context.set_verify_mode(ssl::verify_peer |
                          (options.cert_reqs == 2 ? ssl::verify_fail_if_no_peer_cert : 0));
  // Without a name for its sessions, OpenSSL fails a client that tries to resume one.
  const unsigned char name = 0;
  SSL_CTX_set_session_id_context(context.native_handle(), &name, 1);
}

}  // namespace

std::shared_ptr<TlsContext> load_tls(const TlsOptions& options) {
  if (!options.certfile) {
    if (!options.keyfile && !options.ca_certs && !options.ciphers && options.cert_reqs == 0) {
      return nullptr;
    }
    reject("the other --ssl- flags need --ssl-certfile");
  }
  auto context = std::make_shared<TlsContext>();
  context->set_options(ssl::context::no_tlsv1 | ssl::context::no_tlsv1_1 | SSL_OP_NO_RENEGOTIATION);
  load_identity(options, *context);
  check_clients(options, *context);
  if (options.ciphers &&
      SSL_CTX_set_cipher_list(context->native_handle(), options.ciphers->c_str()) != 1) {
    reject("--ssl-ciphers is '{}', which selects none; see `openssl ciphers`", *options.ciphers);
  }
  return context;
}

Stream::Stream(tcp::socket socket, TlsContext* tls)
    : socket_(std::move(socket)),
      tls_(tls ? std::make_unique<Tls>(socket_, *tls) : nullptr),
      secure_(tls != nullptr) {
  socket_.set_option(tcp::no_delay(true));
}

Stream::~Stream() = default;

awaitable<bool> Stream::handshake() {
  if (!secure_) co_return true;
  const auto [error] =
      co_await tls_->async_handshake(ssl::stream_base::server, asio::as_tuple(asio::use_awaitable));
  if (!error) co_return true;
  if (error.category() != asio::error::get_ssl_category() ||
      ERR_GET_REASON(error.value()) != SSL_R_HTTP_REQUEST) {
    throw boost::system::system_error(error);
  }
  secure_ = false;
  co_return false;
}

void Stream::read_some(asio::mutable_buffer target, ReadHandler done) {
  if (secure_) return tls_->async_read_some(target, std::move(done));
  socket_.async_read_some(target, std::move(done));
}

awaitable<size_t> Stream::write_some(asio::const_buffer bytes) {
  if (secure_) co_return co_await tls_->async_write_some(bytes, asio::use_awaitable);
  co_return co_await socket_.async_write_some(bytes, asio::use_awaitable);
}

awaitable<void> Stream::end_writing() {
  if (std::exchange(secure_, false)) {
    // Sends our closing alert, and does not wait for the client's.
    SSL_set_shutdown(tls_->native_handle(), SSL_RECEIVED_SHUTDOWN);
    co_await tls_->async_shutdown(asio::use_awaitable);
  }
  socket_.shutdown(tcp::socket::shutdown_send);
}

void Stream::close() {
  boost::system::error_code ignored;
  std::ignore = socket_.close(ignored);
}

}  // namespace lockstep
