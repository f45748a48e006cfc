// Every kernel. No include guard: kernels.cc includes this once for each set of instructions.
// clang-format off: each uses those before it
#include "experts.h"
#include "rows.h"
#include "attention.h"
// clang-format on

constexpr Kernels Named(const char* name) { return {name, Linear, Experts, Prologue, Epilogue, Choose, Attention}; }
