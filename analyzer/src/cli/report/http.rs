//! As much HTTP as one page needs: one `GET` for each connection.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

const MOST_HEAD_BYTES: usize = 64 << 10;
const MOST_HEADERS: usize = 100;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Request {
    pub method: String,
    pub path: String,
    /// `None` unless exactly one is given.
    pub host: Option<String>,
    query: String,
}

impl Request {
    /// `None` if what arrives in time is no request.
    pub fn read(stream: &mut TcpStream) -> Option<Request> {
        let (mut head, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        while head.len() < MOST_HEAD_BYTES {
            stream.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
            let mut buffer = [0; 4096];
            let length = stream.read(&mut buffer).ok().filter(|&length| length > 0)?;
            head.extend(&buffer[..length]);
            let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
            let mut parsed = httparse::Request::new(&mut headers);
            if parsed.parse(&head).ok()?.is_complete() {
                let (path, query) = parsed.path?.split_once('?').unwrap_or((parsed.path?, ""));
                let mut hosts =
                    parsed.headers.iter().filter(|h| h.name.eq_ignore_ascii_case("host"));
                let host = hosts.next().filter(|_| hosts.next().is_none());
                return Some(Request {
                    method: parsed.method?.to_owned(),
                    path: path.to_owned(),
                    host: host.map(|host| String::from_utf8_lossy(host.value).to_lowercase()),
                    query: query.to_owned(),
                });
            }
        }
        None
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = self.query.split('&').filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| unescape(pair.1))
    }
}

fn unescape(text: &str) -> String {
    let text = text.replace('+', " ");
    let mut parts = text.split('%');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        let byte = part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        bytes.push(byte.unwrap_or(b'%'));
        bytes.extend(&part.as_bytes()[if byte.is_some() { 2 } else { 0 }..]);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub struct Response {
    pub status: &'static str,
    pub media_type: &'static str,
    pub body: Vec<u8>,
}

impl Response {
    pub fn ok(media_type: &'static str, body: impl Into<Vec<u8>>) -> Response {
        Response { status: "200 OK", media_type, body: body.into() }
    }

    pub fn refusal(status: &'static str, reason: &str) -> Response {
        Response { status, media_type: "text/plain", body: reason.into() }
    }

    pub fn write(&self, stream: &mut TcpStream) -> io::Result<()> {
        let head = format!(
            "HTTP/1.1 {}\r\nContent-Type: {}; charset=utf-8\r\nContent-Length: {}\r\n\
             Cache-Control: no-store\r\nReferrer-Policy: no-referrer\r\n\
             X-Content-Type-Options: nosniff\r\nX-Frame-Options: DENY\r\nConnection: close\r\n\r\n",
            self.status,
            self.media_type,
            self.body.len()
        );
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(&[head.as_bytes(), &self.body].concat())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_undone_and_broken_ones_kept() {
        assert_eq!(super::unescape("mark%3Aa+b%C3%A9%zz%é%"), "mark:a bé%zz%é%");
    }
}
