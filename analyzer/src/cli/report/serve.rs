//! `report --serve`: the page, and the answers to its questions.
//!
//! Other users of the machine can reach loopback, and so can any site open in the browser. So a
//! request must carry the token, and must name this host, which a rebound DNS name does not.
//! Requests name traces by number, never by path.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;

use super::http::{Request, Response};
use super::library::Library;
use crate::analysis::chart::XAxis;
use crate::analysis::report::{Detail, MomentView, View, Zoom};
use crate::cli::context::Context;
use crate::render::report::{self as render, Document};
use crate::{Error, Result};

/// Browsers open up to six connections, and leave some idle.
const WORKERS: usize = 16;
/// The page asks for the finer summaries when it needs them.
const DETAIL: Detail = Detail { columns: Detail::BRIEF.columns, ..Detail::FULL };

struct Server<'a> {
    library: &'a Library,
    hosts: [String; 2],
    token: String,
}

fn cannot_serve(cause: impl std::fmt::Display) -> Error {
    Error::usage(format!("cannot serve: {cause}"), "choose another --port, or leave it out")
}

pub fn listen(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(cannot_serve)
}

pub fn run(listener: TcpListener, library: &Library, context: &Context) -> Result<()> {
    let port = listener.local_addr().map_err(cannot_serve)?.port();
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(cannot_serve)?;
    let server = Server {
        library,
        hosts: ["127.0.0.1", "localhost"].map(|name| format!("{name}:{port}")),
        token: format!("{:032x}", u128::from_le_bytes(secret)),
    };
    context.print(format!("http://{}/?token={}\n", server.hosts[0], server.token))?;
    context.remark("open that address in a browser; Ctrl-C ends the server");
    std::thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                for stream in listener.incoming() {
                    match stream {
                        Ok(stream) => server.attend(stream),
                        Err(_) => std::thread::sleep(Duration::from_millis(100)),
                    }
                }
            });
        }
    });
    Ok(())
}

impl Server<'_> {
    fn attend(&self, mut stream: TcpStream) {
        if let Some(request) = Request::read(&mut stream) {
            // A client that has left needs no answer.
            let _ = self.respond(&request).write(&mut stream);
        }
    }

    fn respond(&self, request: &Request) -> Response {
        if !request.host.as_ref().is_some_and(|host| self.hosts.contains(host)) {
            return Response::refusal("403 Forbidden", "this server answers only to its own host");
        } else if !request.parameter("token").is_some_and(|token| same_secret(&token, &self.token))
        {
            return Response::refusal(
                "403 Forbidden",
                "use the whole address that poolscope printed",
            );
        } else if request.method != "GET" {
            return Response::refusal("405 Method Not Allowed", "only GET is served");
        }
        let answer = match request.path.as_str() {
            "/" | "/index" => Ok(self.index(request.path == "/")),
            "/view" | "/window" | "/moment" => self.about_pool(request),
            _ => Ok(Response::refusal("404 Not Found", "there is no such page")),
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
            Response::ok("text/html", render::page(index, &[], &[]))
        } else {
            json(&index)
        }
    }

    fn about_pool(&self, request: &Request) -> Result<Response> {
        let trace = self.library.trace(parameter(request, "run")?)?;
        let pool = trace.meta().pools.get(parameter::<usize>(request, "pool")?);
        if request.path == "/view" {
            return Ok(json(&Document::new(View::of(&trace, pool, DETAIL))));
        }
        let pool =
            pool.ok_or_else(|| Error::lacks(trace.path(), "such pool", "load the page again"))?;
        if request.path == "/moment" {
            return Ok(json(&MomentView::of(&trace, pool.id, &parameter(request, "at")?, DETAIL)?));
        }
        let by_time = request.parameter("axis").is_some_and(|axis| axis == "time");
        let axis = if by_time { XAxis::Time } else { XAxis::Seq };
        let (from, to) = (parameter(request, "from")?, parameter(request, "to")?);
        Ok(json(&Zoom::of_window(&trace, pool, axis, from, to)))
    }
}

fn parameter<T: FromStr>(request: &Request, name: &str) -> Result<T> {
    let value = request.parameter(name).and_then(|text| text.parse().ok());
    value
        .ok_or_else(|| Error::usage(format!("`{name}` is missing or malformed"), "check its value"))
}

fn json(value: &impl Serialize) -> Response {
    Response::ok("application/json", serde_json::to_vec(value).unwrap_or_default())
}

/// Takes as long wherever the two differ.
fn same_secret(given: &str, own: &str) -> bool {
    let difference = given.bytes().zip(own.bytes()).fold(0, |all, (a, b)| all | (a ^ b));
    given.len() == own.len() && std::hint::black_box(difference) == 0
}
