//! Loading and saving [safetensors](https://crates.io/crates/safetensors) checkpoints.
//!
//! ```no_run
//! # let ctx = pinpool::context(0)?;
//! # let (pool, device) = (pinpool::Pool::new(&ctx)?, pinpool::DevicePool::new(&ctx)?);
//! # let stream = ctx.new_stream()?;
//! use pinpool::checkpoint::{self, Checkpoint};
//!
//! let mut model = Checkpoint::open("Llama-3-8B")?; // a file, a folder, or an index of shards
//! model.retain(|name| !name.starts_with("vision."));
//! model.keep_rows("lm_head.weight", 0..64_128)?; // this GPU's half
//! let tensors = model.load(&pool, &device, &stream, |bytes| println!("{bytes} of {}", model.bytes()))?;
//! let weights = tensors["lm_head.weight"].data.slice(..)?.cast::<u16>()?;
//!
//! checkpoint::save("half.safetensors", &tensors, model.metadata(), &pool, &stream)?;
//! # Ok::<(), pinpool::Error>(())
//! ```

#![forbid(unsafe_code)]

mod find;
mod header;
mod index;
mod json;
mod load;
mod names;
mod replace;
mod save;
mod shard;

use std::{
    fmt,
    fs::File,
    io::{self, Write},
    path::Path,
};

pub use load::{Checkpoint, Tensor};
pub use replace::{Occupant, Replacement};
pub use safetensors::Dtype;
pub use save::{header, save, snapshot};

use crate::base::error::Error;

/// Opening a pipe could wait for ever, and a device could give bytes without end.
fn open_regular(path: &Path) -> io::Result<File> {
    match path.metadata()?.is_file() {
        true => File::open(path),
        false => Err(malformed("it is not a regular file")),
    }
}

fn cannot_load(path: &Path, cause: io::Error) -> Error {
    Error::Checkpoint { action: "load", path: path.into(), cause }
}

/// The message is cut short if need be, since it may quote a name or a value of any length.
fn malformed(problem: impl fmt::Display) -> io::Error {
    let mut text = io::Cursor::new([0; 2000]);
    let ending = if write!(text, "{problem}").is_ok() { "" } else { "..." };
    let text = String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]);
    io::Error::new(io::ErrorKind::InvalidData, format!("{text}{ending}"))
}

fn missing_shard(name: &str) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("the shard {name:?} is missing; download it"))
}
