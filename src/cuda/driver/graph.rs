//! Capturing a stream's work as a graph, and launching that.

use std::{
    marker::PhantomData,
    ptr,
    sync::{Arc, Weak},
};

use cudarc::driver::{CudaContext, CudaStream};

use super::{RestoreContextOnDrop, Scope, api::*, sys::*};

/// One capture of one stream. It must end on the thread that began it.
pub(crate) struct StreamCapture<'a> {
    pub(crate) stream: &'a Arc<CudaStream>,
    id: u64,
    same_thread: PhantomData<*const ()>,
}

/// Whether a stream is still in a capture.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CaptureState {
    Recording,
    /// Some call has broken the capture. It records nothing more, but must still be ended.
    Ruined,
    /// Other code has ended the capture, and may have made a graph of it.
    Taken,
}

fn status_and_id(stream: &CudaStream) -> Result<(u32, u64), Fault> {
    let (_scope, mut status, mut id) = (Scope::enter(stream.context())?, 0, 0);
    // SAFETY: the stream is alive, and both outputs outlive the call. This is the symbol's first
    // version, which every driver keeps.
    unsafe { cuStreamGetCaptureInfo(stream.cu_stream().cast(), &mut status, &mut id)? };
    Ok((status, id))
}

impl<'a> StreamCapture<'a> {
    /// Only this thread's calls can ruin the capture, so other threads go on as they were.
    pub(crate) fn begin(stream: &'a Arc<CudaStream>) -> Result<StreamCapture<'a>, Fault> {
        let _scope = Scope::enter(stream.context())?;
        // SAFETY: the stream is alive.
        unsafe { cuStreamBeginCapture_v2(stream.cu_stream().cast(), CAPTURE_MODE_THREAD_LOCAL)? };
        let mut capture = StreamCapture { stream, id: 0, same_thread: PhantomData };
        capture.id = status_and_id(stream).inspect_err(|_| capture.discard())?.1;
        Ok(capture)
    }

    pub(crate) fn state(&self) -> Result<CaptureState, Fault> {
        Ok(match status_and_id(self.stream)? {
            (CAPTURE_STATUS_ACTIVE, id) if id == self.id => CaptureState::Recording,
            (CAPTURE_STATUS_INVALIDATED, _) => CaptureState::Ruined,
            _ => CaptureState::Taken,
        })
    }

    /// Whether work on `stream` goes into this capture. A stream joins one by waiting for its work.
    pub(crate) fn includes(&self, stream: &CudaStream) -> bool {
        status_and_id(stream).is_ok_and(|(status, id)| match status {
            CAPTURE_STATUS_ACTIVE => id == self.id,
            CAPTURE_STATUS_INVALIDATED => stream.cu_stream() == self.stream.cu_stream(),
            _ => false,
        })
    }

    /// Ends the capture, whether or not that gives a graph.
    pub(crate) fn finish(&self) -> Result<Executable, Fault> {
        let mut handle = ptr::null_mut();
        // SAFETY: the graph is alive during the call, and `handle` outlives it.
        self.end(|graph| unsafe { cuGraphInstantiateWithFlags(&mut handle, graph, 0) })?;
        Ok(Executable { handle, context: RestoreContextOnDrop::new(self.stream.context()) })
    }

    pub(crate) fn discard(&self) {
        _ = self.end(|_| Ok(()));
    }

    fn end(&self, with_graph: impl FnOnce(Handle) -> Result<(), Fault>) -> Result<(), Fault> {
        let mut graph = ptr::null_mut();
        let scope = Scope::enter(self.stream.context())?;
        // SAFETY: the stream is alive, and `graph` outlives the call.
        unsafe { cuStreamEndCapture(self.stream.cu_stream().cast(), &mut graph)? };
        drop(scope);
        let scope = Scope::relaxed(self.stream.context());
        let result = scope.as_ref().map_err(|fault| *fault).and_then(|_| with_graph(graph));
        // SAFETY: the graph is ours, and an executable made from it does not need it.
        _ = unsafe { cuGraphDestroy(graph) };
        result
    }
}

/// A graph that someone else is capturing.
pub(crate) struct GraphInCapture {
    /// No two captures of a process have the same.
    pub(crate) id: u64,
    handle: Handle,
}

impl GraphInCapture {
    /// The graph that work on a stream goes into, unless there is none or it can never run.
    ///
    /// # Safety
    ///
    /// The stream is alive, and is not the legacy stream. Its capture outlasts the result.
    pub(crate) unsafe fn of(stream: Handle) -> Result<Option<GraphInCapture>, Fault> {
        let (mut status, mut id, mut handle) = (0, 0, ptr::null_mut());
        let (no_nodes, no_count) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is alive, and the outputs outlive the call.
        unsafe {
            cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                &mut handle,
                no_nodes,
                no_count,
            )?
        };
        Ok((status == CAPTURE_STATUS_ACTIVE).then_some(GraphInCapture { id, handle }))
    }

    /// A reference that dies soon after the graph, all that was made from it, and their last run.
    pub(crate) fn watch(&self, _: &Scope<'_>) -> Result<Weak<()>, Fault> {
        /// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`, the only kind that there is.
        const UNSYNCHRONISED: u32 = 1;
        unsafe extern "system" fn destroy(alive: *const ()) {
            // SAFETY: the driver calls this once, with the pointer that `into_raw` gave below.
            drop(unsafe { Arc::from_raw(alive) });
        }
        let (alive, mut object) = (Arc::new(()), ptr::null_mut());
        let watcher = Arc::downgrade(&alive);
        // SAFETY: the graph is alive while it is being captured, and takes a reference of its own
        // before ours is released. `destroy` makes no CUDA call and never blocks.
        unsafe {
            cuUserObjectCreate(&mut object, Arc::into_raw(alive), destroy, 1, UNSYNCHRONISED)?;
            let retained = cuGraphRetainUserObject(self.handle, object, 1, 0);
            retained.and(cuUserObjectRelease(object, 1)).map(|()| watcher)
        }
    }
}

/// A graph that is ready to launch.
pub(crate) struct Executable {
    handle: Handle,
    pub(crate) context: RestoreContextOnDrop<CudaContext>,
}

// SAFETY: any thread may use a graph, if no two do at once.
unsafe impl Send for Executable {}
// SAFETY: the only call that uses the handle requires the caller to have the graph to itself.
unsafe impl Sync for Executable {}

impl Executable {
    /// # Safety
    ///
    /// No other thread is launching this graph. All memory that it names stays valid, and free of
    /// conflicting use, until it has run.
    #[inline]
    pub(crate) unsafe fn launch(&self, stream: &CudaStream, _: &Scope<'_>) -> Result<(), Fault> {
        // SAFETY: both handles are alive, and the caller keeps the graph's memory.
        unsafe { cuGraphLaunch(self.handle, stream.cu_stream().cast()) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        if check_process().is_ok() {
            let _scope = Scope::relaxed(&self.context);
            // SAFETY: the handle is ours, and the driver keeps a running graph until it has ended.
            _ = unsafe { cuGraphExecDestroy(self.handle) };
        }
    }
}
