// The module paddle_moe._cpu. Tensors come as addresses, so one build serves every Paddle and every Python.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <omp.h>
#include <pthread.h>

#include <new>

#include "kernels.h"

namespace paddle_moe {
namespace {

int ReadAddress(PyObject* number, void* pointer) {
  *static_cast<void**>(pointer) = PyLong_AsVoidPtr(number);
  return !PyErr_Occurred();
}

int ReadMatrices(PyObject* fields, void* matrices) {
  Matrices& m = *static_cast<Matrices*>(matrices);
  if (!PyArg_ParseTuple(fields, "iLLO&O&O&O&", &m.encoding, &m.rows, &m.depth, ReadAddress, &m.codes, ReadAddress,
                        &m.scales, ReadAddress, &m.multipliers, ReadAddress, &m.zero_points))
    return false;
  if (unsigned(m.encoding) < unsigned(Encoding::kCount)) return true;
  PyErr_Format(PyExc_ValueError, "unknown weight format %d", int(m.encoding));
  return false;
}

template <typename Params>
PyObject* RunWithoutGil(void (*kernel)(const Params&), const Params& params) {
  PyThreadState* state = PyEval_SaveThread();
  try {
    kernel(params);
  } catch (const std::bad_alloc&) {
    PyEval_RestoreThread(state);
    return PyErr_NoMemory();
  }
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

// The arguments are the fields of the params, in order, and then the most lanes to use.
PyObject* Linear(PyObject*, PyObject* arguments) {
  LinearParams p;
  int exact, most_lanes;
  if (!PyArg_ParseTuple(arguments, "O&LO&pO&ii", ReadAddress, &p.tokens, &p.num_tokens, ReadMatrices, &p.weights,
                        &exact, ReadAddress, &p.out, &p.threads, &most_lanes)) {
    return nullptr;
  }
  p.exact = exact;
  return RunWithoutGil(ChooseKernels(most_lanes).linear, p);
}

PyObject* Experts(PyObject*, PyObject* arguments) {
  ExpertsParams p;
  int exact, most_lanes;
  if (!PyArg_ParseTuple(arguments, "O&O&O&LLLO&O&O&O&O&pifO&ii", ReadAddress, &p.tokens, ReadAddress, &p.ids,
                        ReadAddress, &p.weights, &p.num_tokens, &p.slots, &p.num_experts, ReadMatrices, &p.gate_up,
                        ReadMatrices, &p.down, ReadAddress, &p.gate_up_biases, ReadAddress, &p.down_biases, ReadAddress,
                        &p.activation_scales, &exact, &p.activation.kind, &p.activation.limit, ReadAddress, &p.total,
                        &p.threads, &most_lanes)) {
    return nullptr;
  }
  if (unsigned(p.activation.kind) >= Activation::kNumKinds)
    return PyErr_Format(PyExc_ValueError, "unknown activation %d", p.activation.kind);
  p.exact = exact;
  return RunWithoutGil(ChooseKernels(most_lanes).experts, p);
}

PyObject* Prologue(PyObject*, PyObject* arguments) {
  PrologueParams p;
  int most_lanes;
  if (!PyArg_ParseTuple(arguments, "O&LLO&fO&i", ReadAddress, &p.rows, &p.num_rows, &p.width, ReadAddress,
                        &p.norm_weight, &p.eps, ReadAddress, &p.out, &most_lanes)) {
    return nullptr;
  }
  return RunWithoutGil(ChooseKernels(most_lanes).prologue, p);
}

PyObject* Epilogue(PyObject*, PyObject* arguments) {
  EpilogueParams p;
  int most_lanes;
  if (!PyArg_ParseTuple(arguments, "O&LLO&O&fO&i", ReadAddress, &p.values, &p.num_rows, &p.width, ReadAddress, &p.bias,
                        ReadAddress, &p.residual, &p.scale, ReadAddress, &p.out, &most_lanes)) {
    return nullptr;
  }
  return RunWithoutGil(ChooseKernels(most_lanes).epilogue, p);
}

PyObject* Choose(PyObject*, PyObject* arguments) {
  ChoiceParams p;
  int most_lanes;
  if (!PyArg_ParseTuple(arguments, "O&O&LiiiipiipfO&O&i", ReadAddress, &p.logits, ReadAddress, &p.bias, &p.num_tokens,
                        &p.num_logits, &p.num_experts, &p.top_k, &p.scoring, &p.renormalize, &p.num_groups,
                        &p.top_groups, &p.groups_by_best, &p.factor, ReadAddress, &p.ids, ReadAddress, &p.weights,
                        &most_lanes)) {
    return nullptr;
  }
  return RunWithoutGil(ChooseKernels(most_lanes).choose, p);
}

int ReadCache(PyObject* fields, void* cache) {
  CacheView& c = *static_cast<CacheView*>(cache);
  return PyArg_ParseTuple(fields, "O&LLL", ReadAddress, &c.data, &c.block_stride, &c.row_stride, &c.head_stride);
}

// Its fields come in five tuples: the tokens, the caches, the slots, RoPE and the norms.
PyObject* Attention(PyObject*, PyObject* arguments) {
  AttentionParams p;
  int most_lanes;
  if (!PyArg_ParseTuple(arguments, "(O&LLLL)(O&O&LL)(O&O&O&LLL)(O&LLip)(O&O&f)fLO&ii", ReadAddress, &p.qkv,
                        &p.num_tokens, &p.num_heads, &p.num_kv_heads, &p.head_dim, ReadCache, &p.k, ReadCache, &p.v,
                        &p.num_blocks, &p.block_size, ReadAddress, &p.table, ReadAddress, &p.query_offsets, ReadAddress,
                        &p.cached, &p.num_slots, &p.table_width, &p.max_queries, ReadAddress, &p.rotary,
                        &p.num_positions, &p.rotary_width, &p.rotary_dim, &p.neox, ReadAddress, &p.q_norm_weight,
                        ReadAddress, &p.k_norm_weight, &p.norm_eps, &p.scale, &p.window, ReadAddress, &p.out,
                        &p.threads, &most_lanes)) {
    return nullptr;
  }
  return RunWithoutGil(ChooseKernels(most_lanes).attention, p);
}

PyObject* Instructions(PyObject*, PyObject* arguments) {
  int most_lanes;
  return PyArg_ParseTuple(arguments, "i", &most_lanes) ? PyUnicode_FromString(ChooseKernels(most_lanes).name) : nullptr;
}

PyMethodDef methods[] = {{"linear", Linear, METH_VARARGS, nullptr},
                         {"experts", Experts, METH_VARARGS, nullptr},
                         {"prologue", Prologue, METH_VARARGS, nullptr},
                         {"epilogue", Epilogue, METH_VARARGS, nullptr},
                         {"choose", Choose, METH_VARARGS, nullptr},
                         {"attention", Attention, METH_VARARGS, nullptr},
                         {"instructions", Instructions, METH_VARARGS, nullptr},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, -1, methods};

}  // namespace
}  // namespace paddle_moe

PyMODINIT_FUNC PyInit__cpu() {
  // A forked child would wait for OpenMP's threads, which it does not inherit. Both sides start new ones instead.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
  return PyModule_Create(&paddle_moe::module);
}
