//! A socket for packets and descriptors, between two processes of one user. Its name is abstract, so it leaves no file behind.
//! No call blocks but [`wait`].

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{Arc, OnceLock},
    task::Wake,
    time::Duration,
};

pub(crate) use rustix::event::PollFlags;
use rustix::{
    event::{self, EventfdFlags, PollFd},
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType, sockopt,
    },
    process::{self, PidfdFlags},
};

/// No packet is longer.
pub(crate) const LONGEST: usize = 1024;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) struct Socket {
    descriptor: OwnedFd,
    /// The pidfd of the process at the other end. Its death does not close the socket while a forked child
    /// of it has the descriptor, so [`wait`] does.
    peer: OnceLock<OwnedFd>,
}

/// This process's pidfd, for the other side to [watch](Socket::watch). Linux has them from 5.3 on.
pub(crate) fn own_pidfd() -> Option<OwnedFd> {
    process::pidfd_open(process::getpid(), PidfdFlags::empty()).ok()
}

pub(crate) enum Received {
    Packet(Vec<u8>, Vec<OwnedFd>),
    NothingYet,
    /// The other side has closed, and all that it sent has been read.
    End,
}

impl Socket {
    fn new(descriptor: OwnedFd) -> Socket {
        Socket { descriptor, peer: OnceLock::new() }
    }

    fn named(name: &str) -> io::Result<(Socket, SocketAddrUnix)> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((Socket::new(socket), SocketAddrUnix::new_abstract_name(name.as_bytes())?))
    }

    pub(crate) fn listen(name: &str) -> io::Result<Socket> {
        let (socket, address) = Socket::named(name)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(socket)
    }

    pub(crate) fn accept(&self) -> io::Result<Socket> {
        Socket::new(net::accept_with(self, FLAGS)?).with_our_user()
    }

    pub(crate) fn connect(name: &str) -> io::Result<Socket> {
        let (socket, address) = Socket::named(name)?;
        net::connect(&socket, &address)?;
        socket.with_our_user()
    }

    /// Anyone can reach an abstract name, so each side checks the other.
    fn with_our_user(self) -> io::Result<Socket> {
        match self.credentials().uid == process::geteuid().as_raw() {
            true => Ok(self),
            false => {
                Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"))
            }
        }
    }

    /// Whether a signal or a debugger is seen to have stopped the process at the other end.
    pub(crate) fn is_peer_stopped(&self) -> bool {
        let stat = std::fs::read(format!("/proc/{}/stat", self.credentials().pid));
        // The state follows the name, which is in parentheses and may hold any bytes.
        let after_name = stat.as_ref().ok().and_then(|stat| stat.rsplit(|&b| b == b')').next());
        matches!(after_name, Some([b' ', b'T' | b't', ..]))
    }

    /// Those of the process at the other end.
    fn credentials(&self) -> libc::ucred {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let (socket, mut len) =
            (self.descriptor.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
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
        peer
    }

    /// The pidfd that is being [watched](Self::watch).
    pub(crate) fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.peer.get().map(AsFd::as_fd)
    }

    /// Ends the connection when the process with this pidfd ends.
    pub(crate) fn watch(&self, pidfd: Option<OwnedFd>) {
        _ = pidfd.map(|pidfd| self.peer.set(pidfd));
    }

    /// Sends a packet whole, with up to two descriptors, or fails with `WouldBlock`.
    pub(crate) fn send(&self, packet: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        net::sendmsg(self, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// As [`send`](Self::send), but it makes room for this one packet if the socket is full.
    pub(crate) fn send_past_full(&self, packet: &[u8]) -> io::Result<()> {
        match self.send(packet, &[]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            sent => return sent,
        }
        // The kernel doubles the size that it is given, and reports the doubled size.
        let size = sockopt::socket_send_buffer_size(self)?;
        sockopt::set_socket_send_buffer_size(self, size)?;
        let sent = self.send(packet, &[]);
        _ = sockopt::set_socket_send_buffer_size(self, size / 2);
        sent
    }

    pub(crate) fn receive(&self) -> io::Result<Received> {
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

    pub(crate) fn is_hung_up(&self) -> bool {
        wait(self, PollFlags::HUP, None, Some(Duration::ZERO)).is_ok_and(|ready| ready.socket)
    }

    /// Unlike closing, this ends the connection even though forked children have the descriptor too.
    pub(crate) fn shut_down(&self) {
        _ = net::shutdown(self, net::Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Wakes a thread that waits for a socket.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> io::Result<Arc<Bell>> {
        Ok(Arc::new(Bell(event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub(crate) fn ring(&self) {
        _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Waits until the socket has something or the bell rings, and says whether the socket has.
    pub(crate) fn wait_beside(
        &self,
        socket: &Socket,
        timeout: Option<Duration>,
    ) -> io::Result<bool> {
        let ready = wait(socket, PollFlags::IN, Some(self), timeout)?;
        if ready.bell {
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

pub(crate) struct Ready {
    pub(crate) socket: bool,
    bell: bool,
}

/// Waits for the socket, or for the bell. A signal may end the wait with neither.
pub(crate) fn wait(
    socket: &Socket,
    events: PollFlags,
    bell: Option<&Bell>,
    timeout: Option<Duration>,
) -> io::Result<Ready> {
    // The socket stands in for a descriptor that is absent. Polled for nothing, it reports only its end.
    let others = [bell.map(|bell| &bell.0), socket.peer.get()];
    let [ringing, ending] = others.map(|other| match other {
        Some(other) => PollFd::new(other, PollFlags::IN),
        None => PollFd::new(socket, PollFlags::empty()),
    });
    let mut all = [PollFd::new(socket, events), ringing, ending];
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    if let Err(error) = event::poll(&mut all, timeout.as_ref())
        && error != Errno::INTR
    {
        return Err(error.into());
    }
    let [is_ready, has_rung, has_ended] = all.map(|polled| !polled.revents().is_empty());
    if has_ended {
        // What the peer had sent can still be read.
        socket.shut_down();
    }
    Ok(Ready { socket: is_ready || has_ended, bell: has_rung })
}
