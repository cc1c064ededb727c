//! The TCP connection on which a client tells its server what to run.
//!
//! Between two messages it is lent to the measuring programs, so nothing here reads ahead.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const GREETING: &[u8] = b"rucx perftest 1\n";
const PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_MESSAGE: u32 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// From the client: the options of the next test.
    Run(Vec<OsString>),
    /// From either side, before and after a test.
    Ready,
    /// From the server, in place of the first `Ready`.
    Refused(String),
    /// From the client.
    Bye,
}

pub struct Control(pub TcpStream);

impl Control {
    pub fn listen(port: u16, ipv6: bool) -> Result<TcpListener> {
        let any: IpAddr =
            if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        TcpListener::bind((any, port)).with_context(|| format!("cannot listen on port {port}"))
    }

    pub fn connect(server: &str, port: u16, ipv6: bool) -> Result<Self> {
        let connect = || {
            let mut addresses: Vec<SocketAddr> = (server, port).to_socket_addrs()?.collect();
            addresses.sort_by_key(|address| address.is_ipv6() != ipv6);
            TcpStream::connect(&addresses[..])
        };
        Self::greet(connect().with_context(|| format!("cannot reach {server} on port {port}"))?)
    }

    pub fn greet(mut stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut heard = [0; GREETING.len()];
        let greeted = stream.write_all(GREETING).and_then(|()| stream.read_exact(&mut heard));
        ensure!(
            greeted.is_ok() && heard == GREETING,
            "the other side is not rucx's ucx_perftest; both sides must run the same one"
        );
        stream.set_read_timeout(None)?;
        Ok(Self(stream))
    }

    pub fn is_local(&self) -> io::Result<bool> {
        let peer = self.0.peer_addr()?.ip();
        Ok(peer.is_loopback() || peer == self.0.local_addr()?.ip())
    }

    pub fn send(&self, message: &Message) -> Result<()> {
        let text = serde_json::to_vec(message)?;
        let length = u32::try_from(text.len())?.to_be_bytes();
        (&self.0).write_all(&[&length[..], &text].concat()).map_err(gone)
    }

    pub fn receive(&self) -> Result<Message> {
        let mut length = [0; 4];
        (&self.0).read_exact(&mut length).map_err(gone)?;
        let length = u32::from_be_bytes(length);
        ensure!(length <= LARGEST_MESSAGE, "the other side sent a message of {length} bytes");
        let mut text = vec![0; length as usize];
        (&self.0).read_exact(&mut text).map_err(gone)?;
        serde_json::from_slice(&text).context("the other side sent a bad message")
    }

    /// Returns once both sides are ready.
    pub fn meet(&self) -> Result<()> {
        self.ask()?
    }

    /// The same, where the server may refuse, which is the inner error.
    pub fn ask(&self) -> Result<Result<()>> {
        self.send(&Message::Ready)?;
        match self.receive()? {
            Message::Ready => Ok(Ok(())),
            Message::Refused(why) => {
                Ok(Err(anyhow::anyhow!("the server refused: {}", why.escape_debug())))
            }
            _ => anyhow::bail!("the other side is out of step"),
        }
    }
}

/// Not an `io::Error`, since a broken pipe would pass for one on standard output.
fn gone(error: io::Error) -> anyhow::Error {
    anyhow::anyhow!("the other side has gone ({error})")
}
