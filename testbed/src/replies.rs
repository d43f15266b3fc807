//! Error replies in each wire protocol, for [`Fault::Answer`](crate::Fault::Answer).

/// A PostgreSQL `ErrorResponse` without the routine field, as a pooler sends it.
pub fn postgres_error(severity: &str, code: &str, message: &str) -> &'static [u8] {
    let fields = format!("S{severity}\0V{severity}\0C{code}\0M{message}\0\0");
    [b"E", &(fields.len() as u32 + 4).to_be_bytes()[..], fields.as_bytes()].concat().leak()
}

/// A [`postgres_error`] with severity `ERROR`, followed by a `ReadyForQuery` with the transaction `status`.
pub fn postgres_refusal(code: &str, message: &str, status: u8) -> &'static [u8] {
    [postgres_error("ERROR", code, message), b"Z\0\0\0\x05", &[status]].concat().leak()
}

/// A MySQL `ERR_Packet`. For the reply to a command, `sequence` is 1.
pub fn mysql_error(sequence: u8, number: u16, state: &str, message: &str) -> &'static [u8] {
    let body = [&[0xff][..], &number.to_le_bytes(), b"#", state.as_bytes(), message.as_bytes()].concat();
    [&(body.len() as u32).to_le_bytes()[..3], &[sequence], &body].concat().leak()
}

/// An AMQP `Channel.Close` for channel 1, in reply to a `Queue.Declare`.
pub fn amqp_channel_close(code: u16, text: &str) -> &'static [u8] {
    let method =
        [&[0, 20, 0, 40][..], &code.to_be_bytes(), &[text.len() as u8], text.as_bytes(), &[0, 50, 0, 10]].concat();
    [&[1, 0, 1][..], &(method.len() as u32).to_be_bytes(), &method, &[0xce]].concat().leak()
}
