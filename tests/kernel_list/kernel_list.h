#pragma once

#include "backend/devices/kernel_list.h"
