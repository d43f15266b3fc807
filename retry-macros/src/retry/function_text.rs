//! Converts the annotated function to the text that `analysis` reads, and maps a finding back to a span.

use std::env;
use std::path::{Path, PathBuf};

use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::Signature;

use crate::analysis::{Finding, Position, Target};

pub(super) struct FunctionText<'a> {
    name: String,
    name_span: Span,
    signature: String,
    body: String,
    block: &'a Group,
}

impl<'a> FunctionText<'a> {
    pub(super) fn new(signature: &Signature, block: &'a Group) -> Self {
        Self {
            name: signature.ident.to_string(),
            name_span: signature.ident.span(),
            signature: signature.to_token_stream().to_string(),
            body: block.stream().to_string(),
            block,
        }
    }

    pub(super) fn as_target<'s>(&'s self, tx: Option<&'s str>) -> Target<'s> {
        Target {
            name: &self.name,
            signature: &self.signature,
            body: &self.body,
            tx,
            position: find_position(self.name_span),
        }
    }

    /// Returns the span of `finding.token`, falling back to the span of the function's name.
    pub(super) fn find_span(&self, target: &Target<'_>, finding: &Finding<'_>) -> Span {
        let mut spans = Vec::new();
        collect_spans(self.block.stream(), finding.token, &mut spans);
        spans.get(finding.count_earlier_occurrences(target)).copied().unwrap_or(self.name_span)
    }
}

/// Returns `None` if `span` has no local file, as in some editors.
fn find_position(span: Span) -> Option<Position> {
    let span = proc_macro::is_available().then(|| span.unwrap())?;
    let package_directory = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
    // The path is relative to the workspace root, which is rustc's working directory but not always an editor's.
    let file = span.local_file()?;
    let directories = env::current_dir().into_iter().chain(package_directory.ancestors().map(Path::to_owned));
    let file = directories.map(|directory| directory.join(&file)).find(|file| file.is_file())?;
    Some(Position { file, line: span.line(), column: span.column(), package_directory })
}

fn collect_spans(stream: TokenStream, text: &str, spans: &mut Vec<Span>) {
    for token in stream {
        match token {
            TokenTree::Group(group) => collect_spans(group.stream(), text, spans),
            token if token.to_string() == text => spans.push(token.span()),
            _ => {}
        }
    }
}
