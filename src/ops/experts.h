#pragma once

#define TEMPER_EXPERTS_OPS(X)
