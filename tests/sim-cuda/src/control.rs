//! Counting, failing and blocking calls.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char},
    sync::LazyLock,
};

use crate::state::{self, CHANGED, DEVICES, Locked, Result};

/// No call asks about events this often unless it is waiting for one.
const POLLS_IN_A_WAIT: i64 = 100;

#[derive(Default)]
pub(crate) struct Control {
    calls: BTreeMap<&'static str, i64>,
    failures: Vec<Failure>,
    blocking: Option<String>,
    blocked: i64,
    pub(crate) touched: [i64; DEVICES],
    pub(crate) violations: i64,
}

struct Failure {
    name: String,
    code: u32,
    skip: i64,
    times: i64,
}

/// Every call starts here.
pub(crate) fn enter(name: &'static str) -> Result<Locked> {
    static PROCESS: LazyLock<u32> = LazyLock::new(std::process::id);
    assert_eq!(*PROCESS, std::process::id(), "{name} was called in a forked child");
    let mut sim = state::lock();
    *sim.control.calls.entry(name).or_default() += 1;
    if sim.control.blocking.as_deref() == Some(name) {
        sim.control.blocked += 1;
        sim = state::wait_until(sim, |sim| sim.control.blocking.as_deref() != Some(name));
        sim.control.blocked -= 1;
    }
    for failure in sim.control.failures.iter_mut().filter(|f| f.name == name || f.name == "*") {
        failure.skip -= 1;
        if failure.skip < 0 && failure.times > 0 {
            failure.times -= 1;
            return Err(failure.code);
        }
    }
    Ok(sim)
}

/// Runs one command, and returns its figure or 0. A `NAME` is an exported symbol, or `*` for all.
///
/// | Command | Meaning |
/// |---|---|
/// | `calls NAME` | How often it has been called |
/// | `fail NAME CODE SKIP TIMES` | After `SKIP` calls, fail the next `TIMES` |
/// | `block NAME`, `blocked` | Hold such calls, and no others; how many are held |
/// | `held up` | 1 if no queued work can run, and a thread is blocked on some or keeps polling for it |
/// | `forget polls` | Count polls for `held up` from now |
/// | `heal` | Stop failing and blocking |
/// | `attribute ID VALUE` | Set a device attribute |
/// | `cap host BYTES`, `cap device BYTES` | Refuse to allocate past this many more bytes |
/// | `host`, `device`, `peak host`, `peak device` | Bytes allocated |
/// | `objects` | Allocations, streams, events, pools and context references that are alive |
/// | `touched DEVICE` | How many calls used its context |
/// | `node` | The NUMA node of the latest `cuMemCreate` |
/// | `violations` | How many misuses were seen |
/// | `reset` | Forget counts, failures, attributes, caps and peaks |
///
/// # Safety
///
/// `command` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sim_control(command: *const c_char) -> i64 {
    // SAFETY: `command` is a C string, which outlives this call.
    let command = unsafe { CStr::from_ptr(command) }.to_str().unwrap();
    let number = |word: &str| word.parse::<i64>().unwrap();
    let side = |word: &str| usize::from(word == "device");
    let sim = &mut *state::lock();
    let (control, memory) = (&mut sim.control, &mut sim.memory);
    match command.split_whitespace().collect::<Vec<_>>()[..] {
        ["calls", "*"] => return control.calls.values().sum(),
        ["calls", name] => return control.calls.get(name).copied().unwrap_or(0),
        ["held", "up"] => {
            let is_waiting =
                sim.streams.is_awaited || sim.streams.fruitless_polls >= POLLS_IN_A_WAIT;
            return (is_waiting && sim.streams.is_stuck()).into();
        }
        ["blocked"] => return control.blocked,
        [word @ ("host" | "device")] => return memory.bytes[side(word)] as i64,
        ["peak", word] => return memory.peak[side(word)] as i64,
        ["objects"] => {
            let retained = sim.retained.iter().sum::<u32>() as usize;
            return (memory.objects() + sim.streams.objects() + retained) as i64;
        }
        ["touched", device] => return control.touched[number(device) as usize],
        ["node"] => return memory.last_node.into(),
        ["violations"] => return control.violations,
        ["fail", name, code, skip, times] => {
            let (code, skip, times) = (number(code) as u32, number(skip), number(times));
            control.failures.push(Failure { name: name.into(), code, skip, times });
        }
        ["forget", "polls"] => sim.streams.fruitless_polls = 0,
        ["block", name] => control.blocking = Some(name.into()),
        ["heal"] => (control.failures, control.blocking) = (Vec::new(), None),
        ["attribute", id, value] => {
            _ = sim.attributes.insert(number(id) as u32, number(value) as i32)
        }
        ["cap", word, bytes] => {
            memory.cap[side(word)] = Some(memory.bytes[side(word)] + number(bytes) as usize);
        }
        ["reset"] => {
            *control = Control { blocked: control.blocked, ..Control::default() };
            (memory.cap, memory.peak) = ([None; 2], memory.bytes);
            sim.attributes.clear();
        }
        _ => panic!("no such command: {command}"),
    }
    CHANGED.notify_all();
    0
}
