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
mod load;
mod save;

use std::{io, path::Path};

pub use load::{Checkpoint, Tensor};
pub use safetensors::Dtype;
pub use save::save;

use crate::Error;

fn cannot_load(path: &Path, cause: io::Error) -> Error {
    Error::Checkpoint { action: "load", path: path.into(), cause }
}

fn malformed(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
