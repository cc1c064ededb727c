//! Clients and servers: endpoints that meet at an IP address.
//!
//! A client's greeting has its addresses on faster transports. A server that can reach one of them
//! uses it in the accepted connection's place before either side has sent anything.

use std::{
    collections::VecDeque,
    ffi::c_void,
    net::SocketAddr,
    ptr::NonNull,
    rc::Rc,
    sync::{Arc, Mutex, Weak},
};

use ucs::{
    Key, Result, Slab, Status,
    os::{host, service::lock},
    wire::Reader,
};
use uct::{Peer, cm, dial, interop::Introduction};

use super::{Destination, State, Worker};
use crate::{
    address::Address,
    connection::{Endpoint, EndpointParams, LinkKey, Net, Role},
    request::Upcall,
};

/// What a client says first.
pub(crate) struct Greeting {
    token: u64,
    client_id: Option<u64>,
    peer: Option<Arc<Peer>>,
}

impl Greeting {
    fn encode(token: u64, client_id: Option<u64>, address: &[u8]) -> Vec<u8> {
        [
            &token.to_le_bytes()[..],
            &[client_id.is_some().into()],
            &client_id.unwrap_or(0).to_le_bytes(),
            address,
        ]
        .concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let (token, has_id, id) = (reader.u64()?, reader.u8()?, reader.u64()?);
        let peer = Address::unpack(|length| reader.0.get(..length))
            .ok()
            .map(|address| Arc::new(address.0));
        Some(Self { token, client_id: (has_id != 0).then_some(id), peer })
    }
}

/// A client that waits to be accepted or rejected, by any worker.
pub struct ConnRequest {
    pub client: SocketAddr,
    greeting: Greeting,
    request: Mutex<Option<cm::Request>>,
}

impl ConnRequest {
    pub fn client_id(&self) -> Option<u64> {
        self.greeting.client_id
    }

    pub fn reject(&self) {
        lock(&self.request).take();
    }
}

#[derive(Clone, Copy)]
enum Handling {
    Request(unsafe extern "C" fn(*const ConnRequest, *mut c_void)),
    Endpoint(unsafe extern "C" fn(*const Endpoint, *mut c_void)),
}

/// The user's function for each client.
#[derive(Clone, Copy)]
pub struct ListenerHandler(Handling, *mut c_void);

impl ListenerHandler {
    /// `call` is given each request as from `Arc::into_raw`.
    ///
    /// # Safety
    /// `call` accepts `argument` for as long as the listener lives.
    pub unsafe fn of_requests(
        call: unsafe extern "C" fn(*const ConnRequest, *mut c_void),
        argument: *mut c_void,
    ) -> Self {
        Self(Handling::Request(call), argument)
    }

    /// Every client is accepted, and `call` is given its endpoint.
    ///
    /// # Safety
    /// As for [`Self::of_requests`].
    pub unsafe fn of_endpoints(
        call: unsafe extern "C" fn(*const Endpoint, *mut c_void),
        argument: *mut c_void,
    ) -> Self {
        Self(Handling::Endpoint(call), argument)
    }
}

pub struct Listener {
    worker: NonNull<Worker>,
    key: Key<Rc<Listener>>,
    socket: cm::Listener,
    handler: ListenerHandler,
    /// The clients that the user has been told of, and may not have answered.
    waiting: Mutex<Vec<Weak<ConnRequest>>>,
}

#[derive(Default)]
pub(super) struct Listeners {
    all: Slab<Rc<Listener>>,
    /// The clients that the user has yet to be told of.
    arrived: VecDeque<(Key<Rc<Listener>>, ConnRequest)>,
}

impl Listener {
    pub fn address(&self) -> SocketAddr {
        self.socket.address
    }

    /// Stops listening, and rejects the clients that have had no answer.
    ///
    /// # Safety
    /// `this` is a live listener, and is not used again.
    pub unsafe fn destroy(this: NonNull<Self>) {
        // SAFETY: the listener lives until it is taken out of the table, and its worker longer.
        let (key, worker) = unsafe { (this.as_ref().key, this.as_ref().worker.as_ref()) };
        worker.with(|state| drop(state.listeners.all.remove(key)));
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        lock(&self.waiting).iter().filter_map(Weak::upgrade).for_each(|request| request.reject());
    }
}

impl Listeners {
    pub fn on_request(&mut self, net: &mut Net, cookie: u64, request: cm::Request) {
        let of_ucx =
            request.ucx_client_id().map(|client_id| Greeting { token: 0, client_id, peer: None });
        if let Some(greeting) = of_ucx.or_else(|| Greeting::decode(&request.greeting)) {
            let request =
                ConnRequest { client: request.remote, greeting, request: Some(request).into() };
            self.arrived.push_back((Key::from_bits(cookie), request));
            net.requests.upcalls.push_back(Upcall::ConnRequest);
        }
    }
}

impl Worker {
    /// The listener lives until it or the worker is destroyed.
    pub fn listen(
        &self,
        address: SocketAddr,
        handler: ListenerHandler,
    ) -> Result<NonNull<Listener>> {
        self.meet_peers();
        self.with(|state| {
            let listeners = &mut state.listeners.all;
            let key = listeners.next_key();
            let socket =
                cm::Listener::open(&self.transport, &self.context.resources, address, key.bits())?;
            let listener = Rc::new(Listener {
                worker: self.into(),
                key,
                socket,
                handler,
                waiting: Mutex::default(),
            });
            let pointer = NonNull::from(&*listener);
            listeners.insert(listener);
            Ok(pointer)
        })
    }

    pub(super) fn call_listener(&self) {
        let Some((key, request)) = self.state().listeners.arrived.pop_front() else { return };
        let request = Arc::new(request);
        let handler = self.state().listeners.all.get(key).map(|listener| {
            let entry = Arc::downgrade(&request);
            ucs::push_sweeping(&mut lock(&listener.waiting), entry, |it| it.strong_count() > 0);
            listener.handler
        });
        match handler {
            None => {}
            // SAFETY: the handler's maker vouched for it.
            Some(ListenerHandler(Handling::Request(call), argument)) => unsafe {
                call(Arc::into_raw(request), argument)
            },
            Some(ListenerHandler(Handling::Endpoint(call), argument)) => {
                match self.create_endpoint(Destination::Client(request), EndpointParams::default())
                {
                    // SAFETY: as above.
                    Ok(ep) => unsafe { call(ep.as_ptr(), argument) },
                    Err(error) => ucs::error!("cannot accept a client: {error}"),
                }
            }
        }
    }

    /// A link to the listener at `server`, and the addresses of its two ends.
    pub(super) fn call_server(
        &self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        send_id: bool,
        peer_errors: bool,
    ) -> Result<(LinkKey, [SocketAddr; 2])> {
        let (token, settings) = (host::random_u64()?, self.context.settings.clone());
        let transport = self.transport.clone();
        let client_id = send_id.then(|| self.client_id.unwrap_or(0));
        let client = cm::Client::begin(server, from, &self.context.resources, &settings)?;
        let [greeting, without_rdma] = client.greetings(|is_offered| {
            let address = self.address_of(is_offered).unwrap_or_default();
            Greeting::encode(token, client_id, &address)
        });
        let sockets = [client.local, server];
        let connect = async move {
            let dial = client.finish(
                [greeting, without_rdma],
                Introduction { peer_errors, client_id },
                &transport,
            );
            let result = dial::patiently(settings.connect_timeout, server, dial).await;
            result.map_err(|error| {
                error.status().because(format_args!("cannot reach the server at {server}: {error}"))
            })
        };
        Ok((self.state().net.open_link(Role::Private(token), None, connect)?, sockets))
    }

    pub(super) fn answer_client(&self, client: &ConnRequest) -> Result<(LinkKey, [SocketAddr; 2])> {
        let request = lock(&client.request).take();
        let request = request.ok_or_else(|| {
            Status::REJECTED.because("the client was rejected when its listener was destroyed")
        })?;
        let (sockets, token) = ([request.local, request.remote], client.greeting.token);
        let State { net, .. } = &mut *self.state();
        let peer = client.greeting.peer.clone();
        let ways = peer.iter().flat_map(|peer| {
            request.ways_to(&net.ports, peer).into_iter().map(|port| (port, peer.clone()))
        });
        let ways: Vec<_> = ways.collect();
        let (peer, connect) = (peer.filter(|_| !ways.is_empty()), request.connect(ways, token));
        Ok((net.open_link(Role::Private(token), peer, connect)?, sockets))
    }
}
