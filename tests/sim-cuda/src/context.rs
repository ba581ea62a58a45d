//! Devices, contexts and error names.

use std::ffi::{CStr, c_char};

use crate::state::{
    DEVICES, INVALID_CONTEXT, INVALID_VALUE, Out, Result, Sim, THREAD, ensure, put,
};
use crate::stream::wait_for_gpu;

const INVALID_DEVICE: u32 = 101;
pub(crate) const FIRST_CONTEXT: usize = 0xC000;

fn device(ordinal: i32) -> Result<usize> {
    usize::try_from(ordinal).ok().filter(|&device| device < DEVICES).ok_or(INVALID_DEVICE)
}

fn push(sim: &mut Sim, context: usize) -> Result {
    let device = context.wrapping_sub(FIRST_CONTEXT);
    ensure(device < DEVICES, INVALID_CONTEXT)?;
    sim.control.touched[device] += 1;
    THREAD.with_borrow_mut(|thread| {
        *thread.stack.get_mut(thread.depth).ok_or(INVALID_CONTEXT)? = device;
        thread.depth += 1;
        Ok(())
    })
}

fn top() -> usize {
    THREAD
        .with_borrow(|thread| thread.stack[..thread.depth].last().map_or(0, |d| FIRST_CONTEXT + d))
}

fn pop() -> usize {
    let context = top();
    THREAD.with_borrow_mut(|thread| thread.depth = thread.depth.saturating_sub(1));
    context
}

fn name(code: u32) -> *const c_char {
    let name = match code {
        1 => c"CUDA_ERROR_INVALID_VALUE",
        2 => c"CUDA_ERROR_OUT_OF_MEMORY",
        201 => c"CUDA_ERROR_INVALID_CONTEXT",
        400 => c"CUDA_ERROR_INVALID_HANDLE",
        700 => c"CUDA_ERROR_ILLEGAL_ADDRESS",
        801 => c"CUDA_ERROR_NOT_SUPPORTED",
        900..=908 => c"CUDA_ERROR_STREAM_CAPTURE",
        _ => c"CUDA_ERROR_UNKNOWN",
    };
    name.as_ptr()
}

fn write_text(out: *mut c_char, len: i32, text: &CStr) -> Result {
    ensure(text.count_bytes() < len as usize, INVALID_VALUE)?;
    // SAFETY: the driver's contract is that `out` has `len` bytes.
    unsafe { out.copy_from(text.as_ptr(), text.count_bytes() + 1) };
    Ok(())
}

export! {
    fn cuInit(sim, flags: u32) {
        std::env::var("SIM_CUDA_INIT").map_or(Ok(()), |code| Err(code.parse().unwrap()))
    }
    fn cuDriverGetVersion(sim, out: Out<i32>) { put(out, 13000) }
    fn cuGetErrorName(sim, code: u32, out: Out<*const c_char>) { put(out, name(code)) }
    fn cuGetErrorString(sim, code: u32, out: Out<*const c_char>) { put(out, name(code)) }

    fn cuDeviceGetCount(sim, out: Out<i32>) { put(out, DEVICES as i32) }
    fn cuDeviceGet(sim, out: Out<i32>, ordinal: i32) { put(out, device(ordinal)? as i32) }
    fn cuDeviceGetName(sim, out: *mut c_char, len: i32, ordinal: i32) { write_text(out, len, c"sim-cuda") }
    fn cuDeviceGetPCIBusId(sim, out: *mut c_char, len: i32, ordinal: i32) {
        write_text(out, len, c"FFFF:FF:00.0")
    }
    fn cuDeviceTotalMem_v2(sim, out: Out<usize>, ordinal: i32) { put(out, 16 << 30) }
    fn cuDeviceGetAttribute(sim, out: Out<i32>, attribute: u32, ordinal: i32) {
        device(ordinal)?;
        put(out, sim.attribute(attribute))
    }

    fn cuDevicePrimaryCtxRetain(sim, out: Out<usize>, ordinal: i32) {
        let device = device(ordinal)?;
        sim.retained[device] += 1;
        sim.control.touched[device] += 1;
        put(out, FIRST_CONTEXT + device)
    }
    fn cuDevicePrimaryCtxRelease_v2(sim, ordinal: i32) {
        let device = device(ordinal)?;
        sim.retained[device] = sim.retained[device].checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if sim.retained[device] == 0 {
            let mut sim = wait_for_gpu(sim, |sim| sim.streams.is_idle(device));
            if sim.memory.has_any_of(device) {
                sim.violation("a context was destroyed, and took its memory with it");
            }
        }
        Ok(())
    }
    fn cuCtxDestroy_v2(sim, context: usize) {
        sim.violation("a primary context was destroyed by its handle");
        Err(INVALID_CONTEXT)
    }
    fn cuCtxGetCurrent(sim, out: Out<usize>) { put(out, top()) }
    fn cuCtxSetCurrent(sim, context: usize) {
        pop();
        if context == 0 { Ok(()) } else { push(&mut sim, context) }
    }
    fn cuCtxPushCurrent_v2(sim, context: usize) { push(&mut sim, context) }
    fn cuCtxPopCurrent_v2(sim, out: Out<usize>) {
        ensure(top() != 0, INVALID_CONTEXT)?;
        put(out, pop())
    }
    fn cuCtxSynchronize(sim) {
        let device = sim.current()?;
        sim.unsafe_for_capture()?;
        drop(wait_for_gpu(sim, |sim| sim.streams.is_idle(device)));
        Ok(())
    }
    fn cuThreadExchangeStreamCaptureMode(sim, mode: &mut u32) {
        THREAD.with_borrow_mut(|thread| std::mem::swap(&mut thread.capture_mode, mode));
        Ok(())
    }
}
