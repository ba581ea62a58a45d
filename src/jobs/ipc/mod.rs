//! Pinned blocks that other processes fill. It needs Linux.
//!
#![doc = include_str!("../../../docs/processes.md")]

mod channel;
mod consumer;
mod exit;
mod ledger;
mod message;
mod producer;
mod server;
mod token;

pub use consumer::Consumer;
pub use producer::{Outgoing, Producer};
pub use token::Token;
