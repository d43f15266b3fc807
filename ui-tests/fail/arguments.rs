use std::io::Result;

use retry_runtime::retry_transient;

pub struct Upload(pub Vec<u8>);

#[retry_transient(classify = io)]
pub async fn moved(upload: Upload) -> Result<Upload> { Ok(upload) } // error

#[retry_transient(classify = io)]
pub async fn mutated(mut upload: Upload) -> Result<()> { Ok(upload.0.clear()) } // error

fn main() {}
