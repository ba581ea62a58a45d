//! Programs over streams and device buffers, and what they give when run one step at a time.
//!
//! To add a kind of buffer or step: name it here, let `generate` pick it, and carry it out in `run`.

use std::ops::Range;

/// How many bytes of each buffer a program uses.
pub const LEN: usize = 64;
/// How many of each may exist at once. Steps name them by their index.
pub const BUFFERS: usize = 4;
pub const STREAMS: usize = 5;

/// How one of cudarc's context objects behaves. All are of one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Object {
    /// It tracks events throughout, since it keeps a created stream.
    Steady,
    /// It tracks only while the program has a created stream of it.
    Fitful,
    /// Tracking is off.
    Untracked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StreamKind {
    Created,
    Legacy,
    PerThread,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferKind {
    Slice,
    /// A slice from `upload_to_slice` on this stream.
    HandedOver(usize),
    Lease,
}

/// The call that moves the bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Plain,
    Ranges,
    Pitched,
    /// `upload_slice` or `download_slice`.
    Staged,
    /// `upload_file`.
    File,
    /// A device lease's `fill_bytes`.
    Fill,
    /// cudarc's `memset_zeros`.
    Cudarc,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Makes a stream, and drops the one that had this index.
    Stream {
        stream: usize,
        object: usize,
        kind: StreamKind,
    },
    Shut {
        stream: usize,
    },
    /// Opens one of the shut gates, counted from the oldest and wrapping round.
    Open {
        gate: usize,
    },
    Create {
        buffer: usize,
        kind: BufferKind,
        stream: usize,
        byte: u8,
    },
    Drop {
        buffer: usize,
    },
    Write {
        buffer: usize,
        stream: usize,
        call: Call,
        range: Range<usize>,
        byte: u8,
    },
    Read {
        buffer: usize,
        stream: usize,
        call: Call,
    },
    /// A device lease's `copy_from`, or cudarc's `memcpy_dtod`.
    Copy {
        from: usize,
        to: usize,
        stream: usize,
        by_cudarc: bool,
    },
}

pub struct Program {
    pub objects: Vec<Object>,
    pub steps: Vec<Step>,
}

impl Program {
    /// The index of each step that reads, and the bytes that it must get.
    pub fn in_sequence(&self) -> Vec<(usize, Vec<u8>)> {
        let (mut buffers, mut reads) = ([[0; LEN]; BUFFERS], Vec::new());
        for (index, step) in self.steps.iter().cloned().enumerate() {
            match step {
                Step::Create { buffer, byte, .. } => buffers[buffer].fill(byte),
                Step::Write { buffer, range, byte, .. } => buffers[buffer][range].fill(byte),
                Step::Read { buffer, .. } => reads.push((index, buffers[buffer].to_vec())),
                Step::Copy { from, to, .. } => buffers[to] = buffers[from],
                Step::Stream { .. } | Step::Shut { .. } | Step::Open { .. } | Step::Drop { .. } => {
                }
            }
        }
        reads
    }

    pub fn listing(&self) -> String {
        let steps =
            self.steps.iter().enumerate().map(|(index, step)| format!("{index:3} {step:?}\n"));
        format!("context objects: {:?}\n{}", self.objects, steps.collect::<String>())
    }
}
