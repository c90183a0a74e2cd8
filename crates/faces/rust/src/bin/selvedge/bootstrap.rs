//! How the two sides of a command find each other and agree on what to do.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use socket2::{Domain, Socket, TcpKeepalive, Type};

use crate::channel::Channel;
use crate::console;
use crate::helper::{Helper, Job};
use crate::status::Status;
use crate::units::Time;

const PORT: u16 = 17400;
const VERSION: &str = env!("CARGO_PKG_VERSION");
const RETRY: Duration = Duration::from_millis(100);
/// How long the other side may take over a step of setting up. A busy host starts processes and devices slowly.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(next_help_heading = "Between hosts")]
pub struct Bootstrap {
    /// Be the server, and wait for a client [default: port 17400 on every interface]
    #[arg(long, value_name = "[HOST:]PORT", num_args = 0..=1, default_missing_value = "", conflicts_with = "connect")]
    listen: Option<String>,
    /// Be the client of the server on this host. Either side may start first
    #[arg(long, value_name = "HOST[:PORT]")]
    connect: Option<String>,
    /// How long the client waits for the server to start
    #[arg(long, value_name = "TIME", default_value = "60s")]
    wait: Time,
}

/// The options that both sides must share. The client chooses them.
pub trait Plan: Serialize + DeserializeOwned {
    const COMMAND: &str;
    /// The local stand-in for a server.
    const HELPER: Job;
}

/// The client's first message. Its form never changes, so that any two versions can tell that they differ.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    version: String,
    command: String,
    plan: Value,
}

/// The client's side of a bootstrap.
pub struct Server {
    pub channel: Channel,
    helper: Option<Helper>,
}

impl Bootstrap {
    pub fn is_local(&self) -> bool {
        self.listen.is_none() && self.connect.is_none()
    }

    /// Starts listening, if this side is the server.
    pub fn listener(&self) -> Result<Option<Listener>> {
        let Some(at) = self.listen.as_deref().map(str::trim) else { return Ok(None) };
        let bound = match if at.is_empty() { Ok(PORT) } else { at.parse() } {
            Ok(port) => {
                bind((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into()))
            }
            Err(_) => bind(look_up(at)?[0]),
        };
        let listener = bound.map_err(|error| Status::Usage.because(format!("cannot listen: {error}")))?;
        console::remark(format_args!("listening on port {}", listener.local_addr()?.port()));
        Ok(Some(Listener(listener)))
    }

    /// Reaches the server, or starts one here, and has it agree to `plan`.
    pub fn join<P: Plan>(&self, plan: &P) -> Result<Server> {
        let (helper, mut channel) = match &self.connect {
            Some(host) => (None, self.reach(host.trim())?),
            None => Helper::start(P::HELPER, "the server").map(|(helper, channel)| (Some(helper), channel))?,
        };
        channel.send(&Hello {
            version: VERSION.into(),
            command: P::COMMAND.into(),
            plan: serde_json::to_value(plan)?,
        })?;
        match channel.receive::<Option<String>>(PATIENCE)? {
            Some(mismatch) => Err(Status::Usage.because(mismatch)),
            None => Ok(Server { channel, helper }),
        }
    }

    fn reach(&self, host: &str) -> Result<Channel> {
        let (addresses, deadline) = (look_up(host)?, Instant::now() + self.wait.0);
        let mut said = false;
        loop {
            let mut cause = io::Error::from(ErrorKind::TimedOut);
            for address in &addresses {
                let left = deadline.saturating_duration_since(Instant::now());
                match TcpStream::connect_timeout(address, left.clamp(RETRY, Duration::from_secs(5))) {
                    // TCP joins a socket to itself if the kernel happens to give it the port that it is trying.
                    Ok(stream) if stream.local_addr().is_ok_and(|own| own == *address) => {}
                    Ok(stream) => return Ok(over(stream, "the server")?),
                    Err(error) => cause = error,
                }
            }
            let (first, wait) = (addresses[0], self.wait);
            if Instant::now() >= deadline {
                let advice = "start the other side with --listen, and let its port through any firewall";
                return Err(Status::Lost.because(format!("no server at {first} after {wait}: {cause}; {advice}")));
            }
            if !std::mem::replace(&mut said, true) {
                console::remark(format_args!("waiting up to {wait} for a server at {first}"));
            }
            std::thread::sleep(RETRY);
        }
    }
}

impl Server {
    /// Lets a local server end in its own way, so that it can write its statistics.
    pub fn part(self) -> Result<()> {
        self.helper.map_or(Ok(()), |helper| helper.finish_within(PATIENCE))
    }
}

pub struct Listener(TcpListener);

impl Listener {
    /// Calls `meet` for everything that connects and says hello, each on a thread of its own, so that none waits
    /// for another. Anything else that connects is ignored.
    pub fn serve(self, meet: impl Fn(Channel, Hello) + Clone + Send + 'static) {
        std::thread::spawn(move || {
            loop {
                let Ok((stream, from)) = self.0.accept() else {
                    // Descriptors may have run out until some clients leave.
                    std::thread::sleep(RETRY);
                    continue;
                };
                let meet = meet.clone();
                let name = format!("the client at {}", SocketAddr::new(from.ip().to_canonical(), from.port()));
                std::thread::spawn(move || {
                    if let Ok(mut channel) = over(stream, name)
                        && let Ok(hello) = channel.receive(PATIENCE)
                    {
                        meet(channel, hello);
                    }
                });
            }
        });
    }

    /// Waits for one client, and returns its plan. `own` and `given` are as for [`Hello::admit`].
    pub fn one_client<P: Plan>(self, own: &P, given: &[String]) -> Result<(Channel, P)> {
        let (arrive, arrivals) = std::sync::mpsc::channel();
        self.serve(move |channel, hello| _ = arrive.send((channel, hello)));
        let (mut channel, hello) = arrivals.recv()?;
        let plan = hello.admit(&mut channel, own, given)?;
        Ok((channel, plan))
    }
}

impl Hello {
    /// Answers the client, and returns its plan. That must agree with `own` in the options that are `given`.
    pub fn admit<P: Plan>(self, channel: &mut Channel, own: &P, given: &[String]) -> Result<P> {
        let own = serde_json::to_value(own)?;
        let differs = |name: &&String| own.get(name).is_some_and(|value| Some(value) != self.plan.get(name));
        let difference = |name: &String| {
            let (ours, theirs) = (show(&own[name]), show(&self.plan[name]));
            format!("--{} is {ours} on the server and {theirs} on the client", name.replace('_', "-"))
        };
        let differences = given.iter().filter(differs).map(difference).collect();
        self.answer(channel, differences)
    }

    /// As [`admit`](Self::admit), for a helper, which has no options of its own.
    pub fn from_parent<P: Plan>(channel: &mut Channel) -> Result<P> {
        channel.receive::<Self>(PATIENCE)?.answer(channel, Vec::new())
    }

    fn answer<P: Plan>(self, channel: &mut Channel, differences: Vec<String>) -> Result<P> {
        let Self { version, command, plan } = self;
        let agreed = if version != VERSION {
            Err(format!("the server is version {VERSION} and the client is version {version}"))
        } else if command != P::COMMAND {
            Err(format!("the server runs `{}` and the client runs `{command}`", P::COMMAND))
        } else if !differences.is_empty() {
            Err(differences.join("; "))
        } else {
            serde_json::from_value(plan).map_err(|error| format!("the client's options are not valid: {error}"))
        };
        let agreed = agreed.map_err(|reason| format!("the two sides do not match: {reason}"));
        channel.send(&agreed.as_ref().err())?;
        agreed.map_err(|mismatch| Status::Usage.because(mismatch))
    }
}

fn show(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(on) => if *on { "on" } else { "off" }.into(),
        Value::Null => "unset".into(),
        Value::Array(items) if items.is_empty() => "unset".into(),
        Value::Array(items) => items.iter().map(show).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

/// At least one address.
fn look_up(host: &str) -> Result<Vec<SocketAddr>> {
    let found = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => return Ok(vec![(ip, PORT).into()]),
        Err(_) if host.contains(':') => host.to_socket_addrs(),
        Err(_) => (host, PORT).to_socket_addrs(),
    };
    let mut found: Vec<_> = found.map_err(|error| Status::Usage.because(format!("{host:?}: {error}")))?.collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    if found.is_empty() { Err(Status::Usage.because(format!("{host:?} has no address"))) } else { Ok(found) }
}

fn bind(at: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(at), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if at.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&at.into())?;
    socket.listen(1024)?;
    Ok(socket.into())
}

fn over(stream: TcpStream, other: impl Into<String>) -> io::Result<Channel> {
    let socket = Socket::from(stream);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PATIENCE).with_interval(Duration::from_secs(5)))?;
    Ok(Channel::new(socket, other))
}
