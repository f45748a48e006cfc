// The quick ways through paddle_moe/checks.py: reading a tensor's place and comparing dtypes is slow in Python. These
// run many times in a call, so they use CPython's own calling convention, which takes a third of pybind11's time.
#include "common/binding.h"
#include "paddle/utils/small_vector.h"

namespace paddle_moe {
namespace {

// Null for anything but a tensor with memory.
const Tensor* AsTensor(PyObject* value) {
  const Tensor* tensor = paddle::pybind::PyCheckTensor(value) ? &paddle::pybind::CastPyArg2Tensor(value, 0) : nullptr;
  return tensor && tensor->has_allocation() ? tensor : nullptr;
}

bool IsSequence(PyObject* value) { return PyTuple_Check(value) || PyList_Check(value); }

bool HasDtypeAmong(PyObject* tensor, PyObject* dtypes) {
  static PyObject* const name = PyUnicode_InternFromString("dtype");
  if (!IsSequence(dtypes)) return false;
  const auto dtype = pybind11::reinterpret_steal<pybind11::object>(PyObject_GetAttr(tensor, name));
  PyObject **first = PySequence_Fast_ITEMS(dtypes), **end = first + PySequence_Fast_GET_SIZE(dtypes);
  return std::find(first, end, dtype.ptr()) != end;
}

bool HasShape(const phi::DDim& dims, PyObject* shape) {
  if (!IsSequence(shape) || PySequence_Fast_GET_SIZE(shape) != dims.size()) return false;
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyObject* wanted = PySequence_Fast_GET_ITEM(shape, axis);
    if (PyUnicode_Check(wanted)) continue;
    int overflow = 0;
    if (!PyLong_Check(wanted) || PyLong_AsLongLongAndOverflow(wanted, &overflow) != dims[axis]) return false;
  }
  return true;
}

// (value, dtypes, shape, beside): the shape, only if `check_tensor` would accept them. Whatever is unusual is left to
// it.
PyObject* FittingShape(PyObject*, PyObject* const* args, Py_ssize_t count) {
  const Tensor* tensor = count == 4 ? AsTensor(args[0]) : nullptr;
  if (!tensor || !HasDtypeAmong(args[0], args[1])) Py_RETURN_NONE;
  const phi::DDim& dims = tensor->dims();
  if (args[2] != Py_None && !HasShape(dims, args[2])) Py_RETURN_NONE;
  if (args[3] != Py_None) {
    const Tensor* other = AsTensor(args[3]);
    if (!other || other->place() != tensor->place()) Py_RETURN_NONE;
  }
  PyObject* shape = PyList_New(dims.size());
  for (int axis = 0; shape && axis < dims.size(); ++axis) PyList_SET_ITEM(shape, axis, PyLong_FromLongLong(dims[axis]));
  return shape;
}

// A number that differs between places, or None for anything but a tensor with memory.
PyObject* PlaceNumber(PyObject*, PyObject* value) {
  const Tensor* tensor = AsTensor(value);
  if (!tensor) Py_RETURN_NONE;
  return PyLong_FromUnsignedLong(tensor->place().HashValue());
}

// Bytes that tell apart tuples of tensors (by place, dtype and shape), ints, bools and Nones. None for other tuples.
PyObject* Signature(PyObject*, PyObject* values) {
  if (!PyTuple_Check(values)) Py_RETURN_NONE;
  paddle::small_vector<int64_t, 64> words;
  enum Kind { kNone = -4, kFalse, kTrue, kInt };  // A tensor starts with its rank instead.
  for (PyObject *const *value = PySequence_Fast_ITEMS(values), *const *end = value + PyTuple_GET_SIZE(values);
       value != end; ++value) {
    if (*value == Py_None || PyBool_Check(*value)) {
      words.push_back(*value == Py_None ? kNone : *value == Py_True ? kTrue : kFalse);
    } else if (PyLong_CheckExact(*value)) {
      int overflow = 0;
      words.append({kInt, PyLong_AsLongLongAndOverflow(*value, &overflow)});
      if (overflow) Py_RETURN_NONE;
    } else if (const Tensor* tensor = AsTensor(*value)) {
      const phi::DDim& dims = tensor->dims();
      if (dims.size() < 0) Py_RETURN_NONE;
      words.append({dims.size(), int64_t{tensor->place().HashValue()} << 8 | int(tensor->dtype())});
      words.append(dims.Get(), dims.Get() + dims.size());
    } else {
      Py_RETURN_NONE;
    }
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

const PythonExports exports([](pybind11::module_& module) {
  static PyMethodDef functions[] = {{"fitting_shape", reinterpret_cast<PyCFunction>(FittingShape), METH_FASTCALL},
                                    {"place_number", PlaceNumber, METH_O},
                                    {"signature", Signature, METH_O},
                                    {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw pybind11::error_already_set();
});

}  // namespace
}  // namespace paddle_moe
