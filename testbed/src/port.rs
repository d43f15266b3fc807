//! Port reservations that hold across tests and processes, even while nothing listens on the port.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, mem, process};

use socket2::{Domain, Socket, Type};

/// A TCP port on loopback, reserved until this value is dropped.
pub(crate) struct Port {
    pub(crate) number: u16,
    /// The UDP port with the same number is the lock. No server needs it, and it is released when the process exits.
    _lock: UdpSocket,
}

impl Port {
    /// Reserves a port below the ephemeral range, so that no outgoing connection can take it.
    pub(crate) fn free() -> Self {
        static ATTEMPT_COUNT: AtomicU32 = AtomicU32::new(0);
        loop {
            let offset = process::id().wrapping_mul(997).wrapping_add(ATTEMPT_COUNT.fetch_add(1, Ordering::Relaxed));
            if let Some(port) = Self::try_reserve(12_000 + (offset % 20_000) as u16) {
                return port;
            }
        }
    }

    fn try_reserve(number: u16) -> Option<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let lock = UdpSocket::bind(address).ok()?;
        // The probe never listens, so a copy inherited by a forked child cannot block a server.
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        probe.set_reuse_address(true).unwrap();
        probe.bind(&address.into()).ok()?;
        Some(Self { number, _lock: lock })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

/// Returns a loopback port on which nothing listens, reserved until this process exits.
pub fn free_port() -> u16 {
    mem::ManuallyDrop::new(Port::free()).number
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Postgres, Proxy, Shutdown};

    #[test]
    fn reserved_port_is_not_reused_while_nothing_listens() {
        let server = Postgres::start();
        let proxy = Proxy::to(server.port());
        server.stop(Shutdown::Immediate);
        proxy.refuse();
        for number in [server.port(), proxy.port(), free_port()] {
            assert!(Port::try_reserve(number).is_none());
        }
    }
}
