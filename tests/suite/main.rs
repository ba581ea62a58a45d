//! One suite for both drivers: the real one where there is a GPU, and else `tests/sim-cuda`.
//!
//! The tests run one at a time, because they shut streams and make the driver fail. Those that the
//! driver at hand cannot run are reported as ignored.

#[macro_use]
mod support;

mod buffers;
mod contract;
mod copies;
mod device;
mod device_order;
mod environment;
mod faults;
mod futures;
mod limits;
mod model;
mod operating;
mod registered;
mod reuse;
mod soak;
mod sources;
mod staging;
mod threads;
mod waiting;

fn main() -> std::process::ExitCode {
    support::harness::run(&[
        buffers::tests,
        contract::tests,
        copies::tests,
        device::tests,
        device_order::tests,
        environment::tests,
        faults::tests,
        futures::tests,
        limits::tests,
        model::tests,
        operating::tests,
        registered::tests,
        reuse::tests,
        soak::tests,
        sources::tests,
        staging::tests,
        threads::tests,
        waiting::tests,
    ])
}
