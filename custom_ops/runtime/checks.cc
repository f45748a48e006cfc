// The quick way through paddle_moe/checks.py: reading a tensor's place from Python takes most of a check's time.
#include "common/binding.h"

namespace paddle_moe {
namespace {

const Tensor* AsTensor(pybind11::handle value) {
  return paddle::pybind::PyCheckTensor(value.ptr()) ? &paddle::pybind::CastPyArg2Tensor(value.ptr(), 0) : nullptr;
}

// True only if `check_tensor` would accept this shape and device. Whatever is unusual is left to it.
bool Fits(pybind11::handle value, pybind11::handle shape, pybind11::handle beside) {
  const Tensor *tensor = AsTensor(value), *other = AsTensor(beside);
  if (!tensor || !tensor->has_allocation()) return false;
  if (other && !(other->has_allocation() && other->place() == tensor->place())) return false;
  if (shape.is_none()) return true;
  if (!PyTuple_Check(shape.ptr()) && !PyList_Check(shape.ptr())) return false;
  const phi::DDim& dims = tensor->dims();
  if (PySequence_Fast_GET_SIZE(shape.ptr()) != dims.size()) return false;
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyObject* wanted = PySequence_Fast_GET_ITEM(shape.ptr(), axis);
    if (PyUnicode_Check(wanted)) continue;
    int overflow = 0;
    if (!PyLong_Check(wanted) || PyLong_AsLongLongAndOverflow(wanted, &overflow) != dims[axis]) return false;
  }
  return true;
}

const PythonExports exports([](pybind11::module_& module) { module.def("fits", &Fits); });

}  // namespace
}  // namespace paddle_moe
