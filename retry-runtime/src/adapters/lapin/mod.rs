pub(super) mod errors;
mod long_lived;
mod parameters;
