#pragma once

#include "cpu/tiles/plain.h"
#include "cpu/tiles/tinygemm_cpu.h"
