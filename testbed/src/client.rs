//! Minimal SQL clients for a superuser without a password. Tests poll with them, and a `psql` or `mariadb`
//! process for each poll would use more CPU time than the servers do.
//!
//! Each call has its own session, and returns after the server has closed it.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixStream;

/// Runs `sql` as one simple query. Returns the rows of all its statements, with `|` between columns.
pub(crate) fn query_postgres(port: u16, database: &str, sql: &str) -> io::Result<String> {
    let encode = |tag: &[u8], body: &[u8]| [tag, &(body.len() as u32 + 4).to_be_bytes(), body].concat();
    let mut stream = BufReader::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?);
    let startup = encode(b"", format!("\0\x03\0\0user\0postgres\0database\0{database}\0\0").as_bytes());
    stream.get_mut().write_all(&startup)?;

    let (mut rows, mut query) = (Vec::new(), Some(encode(b"Q", format!("{sql}\0").as_bytes())));
    loop {
        let [tag, length @ ..] = stream.read_fixed::<5>()?;
        let body = stream.read_vec(u32::from_be_bytes(length) as usize - 4)?;
        match tag {
            // ErrorResponse
            b'E' => return Err(io::Error::other(String::from_utf8_lossy(&body).replace('\0', " "))),
            // DataRow. NULL has the length -1, and is returned as an empty string.
            b'D' => {
                let (mut remaining, mut columns) = (&body[2..], Vec::new());
                while !remaining.is_empty() {
                    let length = i32::from_be_bytes(remaining.read_fixed()?).max(0);
                    columns.push(remaining.read_text(length as usize)?);
                }
                rows.push(columns.join("|"));
            }
            // ReadyForQuery, which follows the login and then the query.
            b'Z' if let Some(query) = query.take() => stream.get_mut().write_all(&query)?,
            b'Z' => return Ok(close_session(stream, &encode(b"X", b""), &rows)),
            _ => {}
        }
    }
}

/// Runs `sql` on MySQL or MariaDB. Returns the rows of all its statements, with tabs between columns.
pub(crate) fn query_mysql(socket_path: &str, sql: &str) -> io::Result<String> {
    /// `LONG_PASSWORD`, `PROTOCOL_41`, `SECURE_CONNECTION`, `MULTI_STATEMENTS`, `MULTI_RESULTS`, `PLUGIN_AUTH`.
    const CAPABILITIES: u32 = 1 | 1 << 9 | 1 << 15 | 1 << 16 | 1 << 17 | 1 << 19;
    const UTF8MB4: u8 = 45;
    const MORE_RESULTS: u8 = 8;
    const OK: u8 = 0;
    const NULL: u8 = 0xfb;
    const EOF_OR_AUTH_SWITCH: u8 = 0xfe;

    let encode = |sequence: u8, body: &[u8]| [&(body.len() as u32).to_le_bytes()[..3], &[sequence], body].concat();
    let mut stream = BufReader::new(UnixStream::connect(socket_path)?);
    read_mysql_packet(&mut stream)?;
    let login = [&CAPABILITIES.to_le_bytes()[..], &[0, 0, 0, 1, UTF8MB4], &[0; 23], b"root\0\0mysql_native_password\0"];
    stream.get_mut().write_all(&encode(1, &login.concat()))?;
    if read_mysql_packet(&mut stream)?[0] == EOF_OR_AUTH_SWITCH {
        stream.get_mut().write_all(&encode(3, b""))?;
        read_mysql_packet(&mut stream)?;
    }
    stream.get_mut().write_all(&encode(0, format!("\x03{sql}").as_bytes()))?;

    let mut rows = Vec::new();
    loop {
        let header = read_mysql_packet(&mut stream)?;
        let status = if let [OK, fields @ ..] = &header[..] {
            // The status follows the affected row count and the last insert ID.
            let mut remaining = fields;
            read_mysql_integer(&mut remaining).and_then(|_| read_mysql_integer(&mut remaining))?;
            remaining[0]
        } else {
            // Skips the column definitions.
            while read_mysql_packet(&mut stream)?[0] != EOF_OR_AUTH_SWITCH {}
            loop {
                let packet = read_mysql_packet(&mut stream)?;
                if let [EOF_OR_AUTH_SWITCH, _, _, status, _] = packet[..] {
                    break status;
                }
                let (mut remaining, mut columns) = (&packet[..], Vec::new());
                while let Some(&prefix) = remaining.first() {
                    let length = read_mysql_integer(&mut remaining)?;
                    columns.push(if prefix == NULL { "NULL".into() } else { remaining.read_text(length)? });
                }
                rows.push(columns.join("\t"));
            }
        };
        if status & MORE_RESULTS == 0 {
            return Ok(close_session(stream, &encode(0, b"\x01"), &rows));
        }
    }
}

/// Returns the packet's payload, or the server's message if it is an `ERR_Packet`.
fn read_mysql_packet(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let length = u32::from_le_bytes(stream.read_fixed()?) & 0xff_ffff;
    match stream.read_vec(length as usize)? {
        packet if packet[0] == 0xff => Err(io::Error::other(String::from_utf8_lossy(&packet[3..]))),
        packet => Ok(packet),
    }
}

/// Reads a length-encoded integer.
fn read_mysql_integer(input: &mut &[u8]) -> io::Result<usize> {
    let byte_count = match input.read_fixed()? {
        [0xfc] => 2,
        [0xfd] => 3,
        [0xfe] => 8,
        [value] => return Ok(value.into()),
    };
    Ok(input.read_vec(byte_count)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// Waits for the server to close the connection, so that the next query does not count this session.
fn close_session(mut stream: BufReader<impl Read + Write>, terminate_message: &[u8], rows: &[String]) -> String {
    let _ = stream.get_mut().write_all(terminate_message).and_then(|()| io::copy(&mut stream, &mut io::sink()));
    rows.join("\n").trim().to_owned()
}

trait ReadExt: Read {
    fn read_fixed<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    fn read_vec(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    fn read_text(&mut self, length: usize) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.read_vec(length)?).into_owned())
    }
}

impl<R: Read> ReadExt for R {}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use crate::{MariaDb, Postgres};

    #[test]
    fn postgres_client_returns_every_result_set_and_panics_on_an_error() {
        let server = Postgres::start();
        assert_eq!(server.sql("SELECT 1, NULL, 'é'; CREATE TABLE t (); VALUES (2), (3)"), "1||é\n2\n3");
        assert!(catch_unwind(AssertUnwindSafe(|| server.sql("SELECT 1; SELECT 1 / 0"))).is_err());
    }

    #[test]
    fn mysql_client_returns_every_result_set_and_panics_on_an_error() {
        let server = MariaDb::start();
        let rows = server.sql("SELECT '', NULL, 'é'; DO 1; SELECT repeat('x', 300); ");
        assert_eq!(rows, format!("NULL\té\n{}", "x".repeat(300)));
        assert!(catch_unwind(AssertUnwindSafe(|| server.sql("SELECT 1; SELECT missing"))).is_err());
    }
}
