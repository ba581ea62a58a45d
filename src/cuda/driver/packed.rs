//! Launching the kernels that pack and unpack, in the form of [`codec`](crate::base::codec).

use std::ptr;

use super::{Fault, Scope, StreamRef, code::Code};

const THREADS: u32 = 512;
static PTX: &str = concat!(include_str!("packed.ptx"), "\0");

#[derive(Clone, Copy)]
pub(crate) enum Coding {
    /// Writes the packed length of each tile, in four bytes.
    Measure { plain: u64, lens: u64 },
    /// Writes the packed tiles, from an address that is aligned to 16.
    Pack { plain: u64, packed: u64, table: u64 },
    /// Turns the packed tiles at the end of the room into the plain ones. It uses up the table.
    Unpack { room: u64, table: u64 },
}

impl Coding {
    /// A context's first launch of each kernel waits for all work on its GPU.
    ///
    /// # Safety
    ///
    /// The stream's kernels can use each address for this many tiles, which is not zero, until this has run.
    /// A table is aligned to 16, and is that of these tiles.
    pub(crate) unsafe fn launch(self, tiles: usize, stream: StreamRef<'_>) -> Result<(), Fault> {
        static PACK: Code = Code::new(PTX, c"pack");
        static UNPACK: Code = Code::new(PTX, c"unpack");
        let (code, mut values) = match self {
            Coding::Measure { plain, lens } => (&PACK, [plain, lens, 0]),
            Coding::Pack { plain, packed, table } => (&PACK, [plain, packed, table]),
            Coding::Unpack { room, table } => (&UNPACK, [room, table, 0]),
        };
        let (function, _scope) = (code.load(stream.context())?, Scope::enter(stream.context())?);
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: the driver reads as many of these as the kernel has parameters, and the caller keeps their memory.
        unsafe { function.launch(tiles as u32, THREADS, &mut arguments, stream) }
    }
}
