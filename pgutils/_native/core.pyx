# cython: language_level=3, auto_pickle=False, boundscheck=False, wraparound=False
"""The binding of the C++ core. Each call describes its buffers, and runs in the core."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ, PyBuffer_FillInfo, PyObject_CheckBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from cpython.version cimport PY_VERSION_HEX
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy
from libcpp.memory cimport shared_ptr, static_pointer_cast
from libcpp.string cimport string
from libcpp.vector cimport vector

from .cpp cimport *
from .cpp_cuda cimport *
from .cpp_status cimport *

import atexit
import collections
import contextlib
import copyreg
import io
import math
import pickle
import sys
import threading
import time

import numpy

from .. import _errors
from .._config import log
from .._results import Gathered, Message
from . import arguments as _arguments
from . import profiler as _profiler
from . import waiting as _waiting

cnp.import_array()

include "errors.pxi"
include "arguments.pxi"
include "buffers/describe.pxi"
include "buffers/results.pxi"
include "buffers/tensors.pxi"
include "c10d.pxi"
include "profiler.pxi"
include "calls.pxi"
include "fused.pxi"
include "messages.pxi"
include "coalesced.pxi"
include "shipments.pxi"
include "objects.pxi"
include "work.pxi"
include "memory.pxi"
include "threads.pxi"
include "group.pxi"
include "set_up.pxi"
include "status.pxi"
include "nccl.pxi"
include "cuda.pxi"
include "side_stream.pxi"
include "experts.pxi"
include "link.pxi"
include "capi/capi.pxi"
