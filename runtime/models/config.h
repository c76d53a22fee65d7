#pragma once

#include "core/fields.h"
