//! What a producer and its consumer say to each other. Each message is one packet of five numbers, of
//! which the first is its kind, and perhaps some text.

use std::time::Duration;

/// Raised whenever a message changes, since the two sides may be different builds.
pub(super) const VERSION: u64 = 2;

type Numbers = [u64; 5];

/// Defines an enum whose variants have only numbers, and its form as a packet.
macro_rules! messages {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $kind:literal => $variant:ident { $($field:ident),* },)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(super) enum $name {
            $($(#[$about])* $variant { $($field: u64),* },)*
        }

        impl $name {
            pub(super) fn encode(self) -> Vec<u8> {
                let numbers: &[u64] = match self {
                    $($name::$variant { $($field),* } => &[$kind, $($field),*],)*
                };
                let mut packet = bytemuck::cast_slice(numbers).to_vec();
                packet.resize(size_of::<Numbers>(), 0);
                packet
            }

            /// The message, and the text after it.
            pub(super) fn decode(packet: &[u8]) -> Option<($name, &[u8])> {
                let (head, text) = packet.split_at_checked(size_of::<Numbers>())?;
                let message = match bytemuck::pod_read_unaligned::<Numbers>(head) {
                    $([$kind, $($field,)* ..] => $name::$variant { $($field),* },)*
                    _ => return None,
                };
                Some((message, text))
            }
        }
    };
}

messages! {
    /// From a producer. Only `Hello` and `Lease` get a reply.
    Request {
        /// With it comes the producer's pidfd, if the system has such a thing.
        1 => Hello { pid },
        2 => Lease { bytes, nanoseconds },
        /// The producer has dropped the block.
        3 => Release { generation },
        /// The producer has made the block's token, and will not touch the block again.
        4 => HandOver { generation },
        /// The producer is leaving by choice, so it has sent every token that it meant to.
        5 => Goodbye {},
        /// The producer has given up on its last `Lease`. That still gets its one reply, which the producer
        /// ignores, and the consumer takes back the block if it lent one.
        6 => Cancel {},
    }
}

messages! {
    /// From the consumer.
    Reply {
        /// With it come the memory's file and, if the system has such a thing, the consumer's pidfd.
        1 => Welcome { version, limit },
        2 => Block { generation, secret, offset },
        3 => Timeout { limit, in_use, in_flight },
        4 => TooLarge { limit },
        /// The pool could not grow, and the text says why.
        5 => Failed { reserved },
        /// The `Consumer` has been dropped.
        6 => Closed {},
        7 => Cancelled {},
    }
}

/// A timeout in nanoseconds. It saturates at 584 years, which stands for no timeout.
pub(super) fn nanoseconds(timeout: Duration) -> u64 {
    timeout.as_nanos().try_into().unwrap_or(u64::MAX)
}
