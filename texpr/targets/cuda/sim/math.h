// Stands in for the host's <math.h>, which is slow to compile and has functions that a device lacks.
#pragma once
#include "math_functions.h"
