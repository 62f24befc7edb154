//! `report --serve`: the page, and the answers to its questions.
//!
//! Other users of the machine can reach loopback, and so can any site open in the browser. So a
//! request must carry the token, and must name this host, which a rebound DNS name does not.
//! Requests name traces by number, never by path.

use std::net::{Ipv4Addr, TcpListener};
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxhttp::model::{Body, HeaderValue, Method, StatusCode, header};
use serde::Serialize;

use super::library::{Library, lock};
use crate::analysis::chart::XAxis;
use crate::cli::context::Context;
use crate::diagnose::report::{Detail, FollowedView, MomentView, Stacked, Window, Zoom};
use crate::render::report::{self as render, Document};
use crate::trace::Trace;
use crate::{Error, Result};

type Request = oxhttp::model::Request<Body>;
type Response = oxhttp::model::Response<Body>;

/// Each browser opens up to six connections, and leaves some idle.
const MOST_CONNECTIONS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(10);
/// The page asks for finer summaries and single events when it needs them.
const DETAIL: Detail =
    Detail { columns: Detail::BRIEF.columns, events: Detail::BRIEF.events, ..Detail::FULL };
/// This many views are kept, for that many readers or tabs.
const MOST_FOLLOWED: usize = 4;

struct Server {
    library: Library,
    /// By trace and pool. The most recently used is the last.
    followed: Mutex<Vec<((usize, usize), FollowedView)>>,
    hosts: [String; 2],
    token: String,
}

fn cannot_serve(cause: impl std::fmt::Display) -> Error {
    Error::usage(format!("cannot serve: {cause}"), "choose another --port, or leave it out")
}

/// Holds a port, or any free one for 0, while the traces are read.
pub fn reserve(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(cannot_serve)
}

pub fn run(reserved: TcpListener, library: Library, context: &Context) -> Result<()> {
    let address = reserved.local_addr().map_err(cannot_serve)?;
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(cannot_serve)?;
    let server = Server {
        library,
        followed: Mutex::default(),
        hosts: ["127.0.0.1", "localhost"].map(|name| format!("{name}:{}", address.port())),
        token: format!("{:032x}", u128::from_le_bytes(secret)),
    };
    let url = format!("http://{}/?token={}\n", server.hosts[0], server.token);
    drop(reserved);
    let listening = oxhttp::Server::new(move |request| server.respond(request))
        .bind(address)
        .with_global_timeout(PATIENCE)
        .with_max_concurrent_connections(MOST_CONNECTIONS)
        .spawn()
        .map_err(cannot_serve)?;
    context.print(url)?;
    context.remark("open that address in a browser; Ctrl-C ends the server");
    listening.join().map_err(cannot_serve)
}

impl Server {
    fn respond(&self, request: &Request) -> Response {
        let is_own = |host: &HeaderValue| {
            self.hosts.iter().any(|own| host.as_bytes().eq_ignore_ascii_case(own.as_bytes()))
        };
        let hosts: Vec<_> = request.headers().get_all(header::HOST).iter().collect();
        let token = parameter::<String>(request, "token");
        if !matches!(hosts[..], [host] if is_own(host)) {
            return refusal(StatusCode::FORBIDDEN, "this server answers only to its own host");
        } else if !token.is_ok_and(|token| same_secret(&token, &self.token)) {
            return refusal(StatusCode::FORBIDDEN, "use the whole address that poolscope printed");
        } else if request.method() != Method::GET {
            return refusal(StatusCode::METHOD_NOT_ALLOWED, "only GET is served");
        }
        let answer = match request.uri().path() {
            path @ ("/" | "/index") => Ok(self.index(path == "/")),
            "/view" | "/window" | "/sites" | "/moment" => self.about_pool(request),
            _ => Ok(refusal(StatusCode::NOT_FOUND, "there is no such page")),
        };
        // The page shows this to the user, for whom a mistyped moment is no failure of the server.
        answer.unwrap_or_else(|error| {
            json(&serde_json::json!({ "error": format!("{error}: {}", error.help()) }))
        })
    }

    fn index(&self, as_page: bool) -> Response {
        self.library.refresh();
        let index = self.library.index(true);
        if as_page {
            response("text/html; charset=utf-8", render::page(index, &[], &[]))
        } else {
            json(&index)
        }
    }

    fn document(&self, which: (usize, usize), trace: Arc<Trace>) -> Document {
        let earlier = lock(&self.followed).extract_if(.., |own| own.0 == which).last();
        let followed = FollowedView::of(trace, which.1, DETAIL, earlier.map(|own| own.1));
        let view = followed.view();
        let mut kept = lock(&self.followed);
        if kept.len() >= MOST_FOLLOWED {
            kept.remove(0);
        }
        kept.push((which, followed));
        drop(kept);
        self.library.document(which.0, view)
    }

    fn about_pool(&self, request: &Request) -> Result<Response> {
        let (run, place) = (parameter(request, "run")?, parameter::<usize>(request, "pool")?);
        let trace = self.library.trace(run)?;
        let pool = trace.meta().pools.get(place);
        let known_pool =
            || pool.ok_or_else(|| Error::lacks(trace.path(), "such pool", "load the page again"));
        Ok(match request.uri().path() {
            "/view" => json(&self.document((run, place), trace.clone())),
            "/window" => json(&Zoom::of_window(&trace, pool, window(request)?)),
            "/sites" => {
                let seqs = window(request)?.seqs(&trace);
                let stacked = Stacked::of_stretch(&trace, known_pool()?.id, seqs);
                json(&serde_json::json!({ "stacked": stacked }))
            }
            _ => {
                json(&MomentView::of(&trace, known_pool()?.id, &parameter(request, "at")?, DETAIL)?)
            }
        })
    }
}

fn parameter<T: FromStr>(request: &Request, name: &str) -> Result<T> {
    let mut pairs = form_urlencoded::parse(request.uri().query().unwrap_or("").as_bytes());
    let value = pairs.find(|pair| pair.0 == name).and_then(|pair| pair.1.parse().ok());
    value
        .ok_or_else(|| Error::usage(format!("`{name}` is missing or malformed"), "check its value"))
}

fn window(request: &Request) -> Result<Window> {
    let by_time = parameter::<String>(request, "axis").is_ok_and(|axis| axis == "time");
    let axis = if by_time { XAxis::Time } else { XAxis::Seq };
    Ok(Window { axis, from: parameter(request, "from")?, to: parameter(request, "to")? })
}

fn response(media_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, text)| (name, HeaderValue::from_static(text))));
    response
}

fn refusal(status: StatusCode, reason: &'static str) -> Response {
    let mut response = response("text/plain; charset=utf-8", reason);
    *response.status_mut() = status;
    response
}

fn json(value: &impl Serialize) -> Response {
    response("application/json; charset=utf-8", serde_json::to_vec(value).unwrap_or_default())
}

/// Compares in a time that does not tell where the two differ.
fn same_secret(given: &str, own: &str) -> bool {
    let difference = given.bytes().zip(own.bytes()).fold(0, |all, (a, b)| all | (a ^ b));
    given.len() == own.len() && std::hint::black_box(difference) == 0
}
