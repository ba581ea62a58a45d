//! Work on the GPU, with no knowledge of pools. It uses only `base`.
//!
//! From the bottom up: [`driver`] makes the raw calls, [`order`] keeps work in order across streams, and
//! [`flight`] hands buffers to that work until it ends. The heap and the pools call the driver to get
//! their memory. Jobs never call it: they queue work through `order` and `flight`, and may name only
//! what is re-exported here.

pub(crate) mod driver;
pub(crate) mod flight;
pub(crate) mod order;

pub(crate) use driver::{
    Event, Fault, RestoreContextOnDrop, StreamId, check_process,
    copy::{Direction, Rows},
    graph::Executable,
    kernel::CopyKernel,
    packed::Coding,
    same_context,
};
