//! The socket between a producer and its consumer. Its name is abstract, so it leaves no file behind.
//! No call blocks but [`wait`].

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
    task::Wake,
    time::Duration,
};

use rustix::{
    event::{self, EventfdFlags, PollFd, PollFlags},
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
};

use super::message::LONGEST;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket(OwnedFd);

pub(super) enum Received {
    Packet(Vec<u8>, Vec<OwnedFd>),
    NothingYet,
    /// The other side has closed, and all that it sent has been read.
    End,
}

impl Socket {
    fn named(name: &str) -> io::Result<(Socket, SocketAddrUnix)> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((Socket(socket), SocketAddrUnix::new_abstract_name(name.as_bytes())?))
    }

    pub(super) fn listen(name: &str) -> io::Result<Socket> {
        let (socket, address) = Socket::named(name)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(socket)
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        Socket(net::accept_with(self, FLAGS)?).with_our_user()
    }

    pub(super) fn connect(name: &str) -> io::Result<Socket> {
        let (socket, address) = Socket::named(name)?;
        net::connect(&socket, &address)?;
        socket.with_our_user()
    }

    /// Anyone can reach an abstract name, so each side checks the other.
    fn with_our_user(self) -> io::Result<Socket> {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let (socket, mut len) = (self.0.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // Not through rustix, whose type cannot hold the zero pid of a peer in another container.
        // SAFETY: `peer` has the option's type, and outlives the call. A failure leaves it as no user.
        unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &mut len,
            )
        };
        match peer.uid == rustix::process::geteuid().as_raw() {
            true => Ok(self),
            false => {
                Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"))
            }
        }
    }

    /// Sends a packet whole, with up to two descriptors, or fails with `WouldBlock`.
    pub(super) fn send(&self, packet: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        net::sendmsg(self, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub(super) fn receive(&self) -> io::Result<Received> {
        let (mut space, mut packet) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))], [0; LONGEST]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len = match net::recvmsg(
            self,
            &mut [IoSliceMut::new(&mut packet)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            // A peer that closes with mail unread causes one reset, ahead of what it had sent.
            Err(Errno::AGAIN | Errno::CONNRESET) => return Ok(Received::NothingYet),
            received => received?.bytes,
        };
        let rights = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        Ok(if len == 0 {
            Received::End
        } else {
            Received::Packet(packet[..len].to_vec(), rights.flatten().collect())
        })
    }

    pub(super) fn is_hung_up(&self) -> bool {
        wait(self, PollFlags::HUP, None, Some(Duration::ZERO)).is_ok_and(|ready| ready.socket)
    }

    /// Unlike closing, this ends the connection even though forked children have the descriptor too.
    pub(super) fn shut_down(&self) {
        _ = net::shutdown(self, net::Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Wakes a thread that waits for a socket.
pub(super) struct Bell(OwnedFd);

impl Bell {
    pub(super) fn new() -> io::Result<Arc<Bell>> {
        Ok(Arc::new(Bell(event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub(super) fn ring(&self) {
        _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Waits until the socket has something or the bell rings, and says whether the socket has.
    pub(super) fn wait_beside(
        &self,
        socket: &Socket,
        timeout: Option<Duration>,
    ) -> io::Result<bool> {
        let ready = wait(socket, PollFlags::IN, Some(self.0.as_fd()), timeout)?;
        if ready.other {
            _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
        Ok(ready.socket)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

pub(super) struct Ready {
    pub(super) socket: bool,
    pub(super) other: bool,
}

/// Waits for the socket, or for `other` to be readable. A signal may end the wait with neither.
pub(super) fn wait(
    socket: &Socket,
    events: PollFlags,
    other: Option<BorrowedFd<'_>>,
    timeout: Option<Duration>,
) -> io::Result<Ready> {
    let mut both = [
        PollFd::new(socket, events),
        PollFd::from_borrowed_fd(other.unwrap_or(socket.as_fd()), PollFlags::IN),
    ];
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    match event::poll(&mut both[..1 + usize::from(other.is_some())], timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {
            let [socket, other] = both.map(|polled| !polled.revents().is_empty());
            Ok(Ready { socket, other })
        }
        Err(error) => Err(error.into()),
    }
}
