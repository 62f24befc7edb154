//! Serves the latest metrics at `/metrics`. A request causes no reading, so scraping costs nothing.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use oxhttp::model::{Body, HeaderValue, Method, Request, Response, StatusCode, header};

use crate::{Error, Result};

const MOST_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);

/// Holds a port while the traces are read.
pub struct Port(TcpListener);

pub struct Server {
    pub address: SocketAddr,
    metrics: Arc<RwLock<String>>,
}

fn cannot_serve(cause: std::io::Error) -> Error {
    Error::usage(
        format!("cannot serve: {cause}"),
        "choose another --port, or an address of this host for --bind",
    )
}

impl Port {
    pub fn reserve(address: SocketAddr) -> Result<Port> {
        TcpListener::bind(address).map(Port).map_err(cannot_serve)
    }

    pub fn serve(self, metrics: String) -> Result<Server> {
        let address = self.0.local_addr().map_err(cannot_serve)?;
        let metrics = Arc::new(RwLock::new(metrics));
        let latest = metrics.clone();
        drop(self);
        oxhttp::Server::new(move |request| respond(request, address.ip().is_loopback(), &latest))
            .bind(address)
            .with_global_timeout(PATIENCE)
            .with_max_concurrent_connections(MOST_CONNECTIONS)
            .spawn()
            .map_err(cannot_serve)?;
        Ok(Server { address, metrics })
    }
}

impl Server {
    pub fn publish(&self, metrics: String) {
        *self.metrics.write().unwrap_or_else(PoisonError::into_inner) = metrics;
    }
}

/// A site in a browser can reach loopback through a DNS name of its own, so such names are refused.
fn names_this_host(request: &Request<Body>) -> bool {
    let host = request.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
}

fn respond(
    request: &Request<Body>,
    is_on_loopback: bool,
    metrics: &RwLock<String>,
) -> Response<Body> {
    let (status, text) = match (request.method(), request.uri().path()) {
        _ if is_on_loopback && !names_this_host(request) => {
            (StatusCode::FORBIDDEN, "Ask for localhost or an IP address.\n".to_owned())
        }
        (&Method::GET, "/metrics") => {
            (StatusCode::OK, metrics.read().unwrap_or_else(PoisonError::into_inner).clone())
        }
        (&Method::GET, _) => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".to_owned()),
        _ => (StatusCode::METHOD_NOT_ALLOWED, "Only GET is served.\n".to_owned()),
    };
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    let media_type = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, media_type);
    response
}
