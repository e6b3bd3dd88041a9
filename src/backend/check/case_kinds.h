#pragma once

// Each struct in these headers describes a case, and its make() builds the op. Where a type may be act or
// f32, a flag asks for f32.

#include "backend/check/attention_cases.h"
#include "backend/check/generation_cases.h"
#include "backend/check/image_cases.h"
#include "backend/check/matrix_cases.h"
#include "backend/check/row_cases.h"
#include "backend/check/training_cases.h"
