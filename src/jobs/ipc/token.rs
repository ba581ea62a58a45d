//! The few bytes that stand for a block on its way between processes.

use crate::base::error::{Error, Result};

/// The right to one filled block, from [`Outgoing::into_token`](super::Outgoing::into_token). Send its
/// bytes to the consumer by any means. It can be [redeemed](super::Consumer::redeem) once.
///
/// ```
/// use pinpool::ipc::Token;
///
/// assert!(Token::from_bytes(b"too short").is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    /// The consumer numbers the blocks that it lends, and never uses a number twice.
    pub(super) generation: u64,
    /// How many of the block's bytes were handed over.
    pub(super) bytes: u64,
    check: u64,
}

impl Token {
    /// The length of a token in bytes.
    pub const LEN: usize = 24;

    /// `secret` is known only to the consumer and to the block's producer. So a damaged token, or one of
    /// another consumer, names no block.
    pub(super) fn new(generation: u64, bytes: u64, secret: u64) -> Token {
        // Folding the product's halves together keeps damage to the length from cancelling damage to the check.
        let product = u128::from(secret ^ bytes) * 0x9E37_79B9_7F4A_7C15;
        Token { generation, bytes, check: (product >> 64) as u64 ^ product as u64 }
    }

    /// The form to send. It is not for storing, since it means nothing once its consumer is gone.
    pub fn to_bytes(self) -> [u8; Token::LEN] {
        bytemuck::cast([self.generation, self.bytes, self.check])
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave. Redeeming finds any damage but a wrong length.
    pub fn from_bytes(bytes: &[u8]) -> Result<Token> {
        let [generation, bytes, check] = bytemuck::try_pod_read_unaligned(bytes).map_err(|_| {
            Error::invalid(format!(
                "a token has {} bytes, and this has {}",
                Token::LEN,
                bytes.len()
            ))
        })?;
        Ok(Token { generation, bytes, check })
    }
}
