//! Having another thread call a function at its next step.
//!
//! Python 3.10 and 3.11 let a thread set only its own trace function, so [`interrupt`] sets it in the other
//! thread's state. That is in Rust because no thread may end meanwhile, and Python code cannot keep the GIL.
//! Later versions have hooks that all threads share, for which there is [`once_in_each_thread`].

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::{c_int, c_ulong},
    iter::successors,
    ptr,
};

use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, ffi, prelude::*};

/// Calls `work` if this thread has yet to in this round. It is in Rust because it runs at every call in the
/// process, and it ignores what Python says of that call.
#[pyfunction]
#[pyo3(signature = (round, work, _code, _offset, _error = None, /))]
pub fn once_in_each_thread(
    round: u64,
    work: &Bound<'_, PyAny>,
    _code: &Bound<'_, PyAny>,
    _offset: &Bound<'_, PyAny>,
    _error: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    thread_local!(static LATEST: Cell<u64> = const { Cell::new(0) });
    if LATEST.replace(round) != round {
        work.call0()?;
    }
    Ok(())
}

type Tracer = unsafe extern "C" fn(*mut ffi::PyObject, *mut ffi::PyObject, c_int, usize) -> c_int;

/// The kind of event that comes before each instruction.
const OPCODE: c_int = 7;

/// The fields that we need of a `PyThreadState`.
#[derive(Clone, Copy)]
struct Fields {
    newer: *mut *mut u8,
    older: *mut *mut u8,
    /// It leads to the flag that has the interpreter call the tracer.
    cframe: *mut *mut u8,
    tracer: *mut Option<Tracer>,
    thread: *mut c_ulong,
}

impl Fields {
    /// The offsets are those of `Include/cpython/pystate.h`, which is final for both versions.
    fn of(py: Python<'_>, state: *mut u8) -> Option<Fields> {
        let version = py.version_info();
        let [cframe, tracer, thread] = match (version.major, version.minor, size_of::<usize>()) {
            (3, 10, 8) => [48, 64, 176],
            (3, 11, 8) => [56, 72, 152],
            _ => return None,
        };
        let at = |offset| state.wrapping_add(offset);
        (!state.is_null()).then(|| Fields {
            newer: at(0).cast(),
            older: at(8).cast(),
            cframe: at(cframe).cast(),
            tracer: at(tracer).cast(),
            thread: at(thread).cast(),
        })
    }

    fn own(py: Python<'_>) -> Option<Fields> {
        // SAFETY: a thread that has the GIL has a state.
        Fields::of(py, unsafe { ffi::PyThreadState_Get() }.cast())
    }
}

struct Request {
    work: Py<PyAny>,
    /// A debugger's or a coverage tool's, which is put back.
    displaced: Option<Tracer>,
}

/// By the address of the tracer's field. It is locked only under the GIL, and never while Python runs.
static REQUESTS: Mutex<BTreeMap<usize, Request>> = Mutex::new(BTreeMap::new());

/// Has a thread call `work` once: at its next line, call or return, or at its next instruction if its frame
/// has `f_trace_opcodes`. If it has yet to make an earlier such call, that one stands for both.
#[pyfunction]
pub fn interrupt(thread: c_ulong, work: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = work.py();
    let unknown = || PyRuntimeError::new_err("pinpool cannot reach the threads of this Python");
    let own = Fields::own(py).ok_or_else(unknown)?;
    // Dropping one may run Python, so that comes last.
    let mut stale = Vec::new();
    // SAFETY: Python and PyTorch unlink a state, and change the fields that we write, only under the GIL,
    // which we keep. A foreign thread may join at the newer end without it, so the walk never turns back.
    unsafe {
        let newer = successors(Some(own), |it| Fields::of(py, it.newer.read_volatile()));
        let older = successors(Some(own), |it| Fields::of(py, *it.older));
        // A thread that is about to start has its parent's number, so several may match.
        for state in newer.chain(older) {
            let is_asked = (*state.tracer).is_some_and(|it| ptr::fn_addr_eq(it, trace as Tracer));
            if state.thread.read_volatile() == thread && !is_asked {
                let displaced = state.tracer.replace(Some(trace));
                let request = Request { work: work.clone().unbind(), displaced };
                stale.push(REQUESTS.lock().insert(state.tracer.addr(), request));
                **state.cframe = u8::MAX;
            }
        }
    }
    Ok(())
}

/// # Safety
///
/// Only the interpreter may call it, as the current thread's tracer.
unsafe extern "C" fn trace(
    object: *mut ffi::PyObject,
    frame: *mut ffi::PyObject,
    event: c_int,
    argument: usize,
) -> c_int {
    // SAFETY: a tracer runs under the GIL, and may replace itself. The state's `object` is still the one
    // that the displaced tracer was set with.
    unsafe {
        let py = Python::assume_attached();
        let Some(state) = Fields::own(py) else { return 0 };
        let Some(request) = REQUESTS.lock().remove(&state.tracer.addr()) else { return 0 };
        *state.tracer = request.displaced;
        let result = ffi::PyObject_CallNoArgs(request.work.into_bound(py).as_ptr());
        if Bound::from_owned_ptr_or_opt(py, result).is_none() {
            return -1;
        }
        request
            .displaced
            .filter(|_| event != OPCODE)
            .map_or(0, |it| it(object, frame, event, argument))
    }
}
