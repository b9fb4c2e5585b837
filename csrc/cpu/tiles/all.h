#pragma once

#include "cpu/tiles/fragments.h"
#include "cpu/tiles/plain.h"
#include "cpu/tiles/tinygemm_cpu.h"
