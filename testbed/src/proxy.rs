use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::SockRef;

use crate::port::Port;

/// What the proxy does to a connection when the client sends a chosen message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Closes both sides without forwarding the message.
    CutBefore,
    /// Forwards the message, and closes both sides instead of forwarding the reply. If the message has no reply,
    /// closes both sides one second after the client's next message.
    CutAfter,
    /// Closes both sides after forwarding this many bytes of the reply.
    CutAnswerAt(usize),
    /// Forwards the message and closes the client's side immediately. The server continues executing.
    CutDuring,
    /// Closes the client's side without forwarding the message. The server's side stays open.
    Orphan,
    /// Resets the client's side without forwarding the message.
    Reset,
    /// Drops this message and all later traffic, and keeps the connection open.
    StallBefore,
    /// Forwards the message, then drops all later traffic and keeps the connection open.
    StallAfter,
    /// Replies with these bytes, as a pooler would, without forwarding the message.
    Answer(&'static [u8]),
    /// Like [`Answer`](Self::Answer), and then closes both sides.
    AnswerAndCut(&'static [u8]),
    /// Forwards the message with the first string replaced by the second.
    Replace(&'static str, &'static str),
}

type Rule = Box<dyn FnMut(&[u8]) -> Option<Fault> + Send>;

/// A TCP proxy on loopback. A message is the data of one read from the client, which is normally one round trip. The
/// proxy has its own threads, so a blocked or paused runtime does not stop it.
pub struct Proxy {
    port: Port,
    shared: Arc<Shared>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    upstream: AtomicU16,
    rule: Mutex<Rule>,
    accepting: AtomicBool,
    faults: AtomicUsize,
    connections: AtomicUsize,
    round_trips: AtomicUsize,
    reply_delay: Mutex<Duration>,
    open_connections: Mutex<Vec<Weak<Connection>>>,
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
    fault: Mutex<Option<Fault>>,
    is_cut: AtomicBool,
    /// Whether the client has sent anything since the last reply.
    awaits_reply: AtomicBool,
}

impl Proxy {
    /// Starts a proxy to `upstream` that causes no faults yet.
    pub fn to(upstream: u16) -> Self {
        let shared = Arc::new(Shared {
            upstream: upstream.into(),
            rule: Mutex::new(Box::new(|_| None)),
            accepting: false.into(),
            faults: 0.into(),
            connections: 0.into(),
            round_trips: 0.into(),
            reply_delay: Mutex::default(),
            open_connections: Mutex::default(),
        });
        let proxy = Self { port: Port::free(), shared, acceptor: Mutex::default() };
        proxy.accept();
        proxy
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// The number of faults injected so far. Each [`refuse`](Self::refuse) or [`cut_all`](Self::cut_all) counts as
    /// one.
    pub fn faults(&self) -> usize {
        self.shared.faults.load(SeqCst)
    }

    /// The number of connections accepted so far.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    /// The number of replies so far that followed a message. Pipelined messages count once only if they all arrive
    /// before the first reply, which [`delay_replies`](Self::delay_replies) ensures.
    pub fn round_trips(&self) -> usize {
        self.shared.round_trips.load(SeqCst)
    }

    /// Holds each later reply for `delay`.
    pub fn delay_replies(&self, delay: Duration) {
        *self.shared.reply_delay.lock().unwrap() = delay;
    }

    /// Calls `rule` with each later message and injects the fault that it returns. Replaces the previous rule.
    pub fn rule(&self, rule: impl FnMut(&[u8]) -> Option<Fault> + Send + 'static) {
        // A message that was sent before this call, such as one that nobody awaits, belongs to the previous rule.
        let connections: Vec<_> =
            self.shared.open_connections.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        for connection in connections {
            while connection.has_unread_message() {
                thread::sleep(Duration::from_micros(200));
            }
        }
        *self.shared.rule.lock().unwrap() = Box::new(rule);
    }

    /// Calls `observer` with each later message. Replaces the previous rule, and injects no faults.
    pub fn watch(&self, mut observer: impl FnMut(&[u8]) + Send + 'static) {
        self.rule(move |message| {
            observer(message);
            None
        });
    }

    /// Injects `fault` at the next message that contains `text`.
    pub fn once(&self, text: &'static str, fault: Fault) {
        let mut fault = Some(fault);
        self.rule(move |message| fault.take_if(|_| contains(message, text)));
    }

    /// Injects `fault` at the message that follows the next `skip` messages.
    pub fn at(&self, skip: usize, fault: Fault) {
        let mut messages = 0..;
        self.rule(move |_| (messages.next() == Some(skip)).then_some(fault));
    }

    /// Injects `fault` at every `n`th message that contains `text`.
    pub fn every(&self, n: usize, text: &'static str, fault: Fault) {
        let mut match_count = 0;
        self.rule(move |message| {
            match_count += usize::from(contains(message, text));
            (contains(message, text) && match_count % n == 0).then_some(fault)
        });
    }

    /// Overwrites `text` in every message with `replacement`, which must have the same length. Each counts as a
    /// fault.
    pub fn replace(&self, text: &'static str, replacement: &'static str) {
        self.rule(move |message| contains(message, text).then_some(Fault::Replace(text, replacement)));
    }

    /// Sends new connections to another server.
    pub fn redirect(&self, upstream: u16) {
        self.shared.upstream.store(upstream, SeqCst);
    }

    /// Closes every connection, and refuses new ones until [`accept`](Self::accept).
    pub fn refuse(&self) {
        let Some(acceptor) = self.acceptor.lock().unwrap().take() else { return };
        self.shared.accepting.store(false, SeqCst);
        // Unblocks the acceptor thread.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port()));
        acceptor.join().unwrap();
        self.cut_all();
    }

    /// Closes every connection.
    pub fn cut_all(&self) {
        self.shared.faults.fetch_add(1, SeqCst);
        self.shared
            .open_connections
            .lock()
            .unwrap()
            .drain(..)
            .filter_map(|connection| connection.upgrade())
            .for_each(|connection| connection.cut());
    }

    /// Accepts connections again.
    pub fn accept(&self) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port())).unwrap();
        let shared = Arc::clone(&self.shared);
        shared.accepting.store(true, SeqCst);
        *self.acceptor.lock().unwrap() = Some(thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| shared.accepting.load(SeqCst)) {
                shared.connect(client);
            }
            // A child process that another thread has just forked may hold a copy of the socket.
            let _ = SockRef::from(&listener).shutdown(Shutdown::Both);
        }));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse();
    }
}

impl Shared {
    fn connect(self: &Arc<Self>, client: TcpStream) {
        self.connections.fetch_add(1, SeqCst);
        let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, self.upstream.load(SeqCst))) else { return };
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        let (is_cut, awaits_reply) = Default::default();
        let connection = Arc::new(Connection { client, server, fault: Mutex::default(), is_cut, awaits_reply });
        self.open_connections.lock().unwrap().push(Arc::downgrade(&connection));
        let (shared, reply_shared, reply_connection) = (Arc::clone(self), Arc::clone(self), Arc::clone(&connection));
        thread::spawn(move || connection.forward_messages(&shared));
        thread::spawn(move || reply_connection.forward_replies(&reply_shared));
    }
}

impl Connection {
    fn forward_messages(&self, shared: &Shared) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(1..) = self.client.peek(&mut [0]) {
            let mut rule = shared.rule.lock().unwrap();
            let Ok(length) = (&self.client).read(&mut buffer) else { break };
            let message = &buffer[..length];
            self.awaits_reply.store(true, SeqCst);
            // A message that was in flight when the connection was closed must not trigger a newer rule.
            if self.is_cut.load(SeqCst) {
                return;
            }
            let fault = rule(message);
            drop(rule);
            if let Some(fault) = fault {
                *self.fault.lock().unwrap() =
                    (!matches!(fault, Fault::Answer(_) | Fault::Replace(..))).then_some(fault);
                shared.faults.fetch_add(1, SeqCst);
            }
            let _ = match fault {
                Some(Fault::CutBefore | Fault::Orphan | Fault::Reset | Fault::StallBefore) => Ok(()),
                Some(Fault::Answer(reply) | Fault::AnswerAndCut(reply)) => (&self.client).write_all(reply),
                Some(Fault::Replace(text, replacement)) => {
                    (&self.server).write_all(&replace_text(message, text, replacement))
                }
                _ => (&self.server).write_all(message),
            };
            match fault {
                None | Some(Fault::Answer(_) | Fault::Replace(..)) => {}
                Some(Fault::CutBefore | Fault::AnswerAndCut(_)) => break,
                Some(Fault::CutDuring | Fault::Orphan) => return drop(self.client.shutdown(Shutdown::Both)),
                Some(Fault::Reset) => {
                    // With a linger time of zero, closing the socket sends a reset.
                    let _ = SockRef::from(&self.client).set_linger(Some(Duration::ZERO));
                    return drop(self.server.shutdown(Shutdown::Both));
                }
                Some(Fault::CutAfter) => {
                    // The client may be pipelining, so allow time for the reply to the first message.
                    if let Ok(1..) = (&self.client).read(&mut buffer) {
                        thread::sleep(Duration::from_secs(1));
                        self.cut();
                    }
                    return;
                }
                Some(Fault::CutAnswerAt(_)) => return,
                Some(Fault::StallBefore | Fault::StallAfter) => {
                    return drop(std::io::copy(&mut &self.client, &mut std::io::sink()));
                }
            }
        }
        self.cut();
    }

    fn forward_replies(&self, shared: &Shared) {
        let mut buffer = vec![0; 1 << 16];
        let mut forwarded_length = 0;
        while let Ok(length @ 1..) = (&self.server).read(&mut buffer) {
            let delay = *shared.reply_delay.lock().unwrap();
            thread::sleep(delay);
            shared.round_trips.fetch_add(self.awaits_reply.swap(false, SeqCst).into(), SeqCst);
            let fault = *self.fault.lock().unwrap();
            let length = match fault {
                None => length,
                Some(Fault::CutAnswerAt(limit)) => length.min(limit - forwarded_length),
                Some(Fault::CutAfter) => {
                    self.wait_for_pipelined_statements();
                    break;
                }
                Some(_) => continue,
            };
            let _ = (&self.client).write_all(&buffer[..length]);
            forwarded_length += if fault.is_some() { length } else { 0 };
            if fault == Some(Fault::CutAnswerAt(forwarded_length)) {
                break;
            }
        }
        if !matches!(*self.fault.lock().unwrap(), Some(Fault::Reset | Fault::StallBefore | Fault::StallAfter)) {
            self.cut();
        }
    }

    /// One message can hold a check and a COMMIT, which have separate replies. The server closes the connection after
    /// it has executed both.
    fn wait_for_pipelined_statements(&self) {
        let _ = (self.server.shutdown(Shutdown::Write), self.server.set_read_timeout(Some(Duration::from_secs(1))));
        let _ = std::io::copy(&mut &self.server, &mut std::io::sink());
    }

    fn has_unread_message(&self) -> bool {
        let is_forwarding = !self.is_cut.load(SeqCst) && self.fault.lock().unwrap().is_none();
        let (buffer, flags) = (&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT);
        is_forwarding && matches!(SockRef::from(&self.client).recv_with_flags(buffer, flags), Ok(1..))
    }

    fn cut(&self) {
        self.is_cut.store(true, SeqCst);
        let _ = (self.client.shutdown(Shutdown::Both), self.server.shutdown(Shutdown::Both));
    }
}

fn replace_text(message: &[u8], text: &str, replacement: &str) -> Vec<u8> {
    let mut message = message.to_vec();
    let at = message.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    message[at..at + text.len()].copy_from_slice(replacement.as_bytes());
    message
}

/// Returns whether `message` contains `text`.
pub fn contains(message: &[u8], text: &str) -> bool {
    text.is_empty() || message.windows(text.len()).any(|window| window == text.as_bytes())
}
