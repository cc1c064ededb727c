//! One definition of a C enum for both rustc and cbindgen.

use proc_macro::TokenStream;
use quote::quote;
use syn::{Data, DeriveInput, Error, Ident, parse_macro_input};

/// Turns an enum into an integer alias and one constant per enumerator.
///
/// C may pass any integer where it declares an enum, so Rust must never hold one as an enum.
/// cbindgen reads the source without expanding this attribute, and writes a real C enum.
///
/// | Attribute | Alias | Constants |
/// |---|---|---|
/// | `#[c_enum]` | `c_uint` | the alias |
/// | `#[c_enum(u64)]` | `c_uint` | `u64`, for bits of a 64-bit field |
/// | `#[c_enum(Newtype)]` | `Newtype` | `Newtype(value)` |
#[proc_macro_attribute]
pub fn c_enum(argument: TokenStream, item: TokenStream) -> TokenStream {
    let argument = parse_macro_input!(argument as Option<Ident>);
    let item = parse_macro_input!(item as DeriveInput);
    let name = &item.ident;
    let Data::Enum(data) = &item.data else {
        let error = Error::new_spanned(name, "`c_enum` applies to enums only");
        return error.to_compile_error().into();
    };
    let constant_type = argument.as_ref().unwrap_or(name);
    let newtype = argument.as_ref().filter(|argument| *argument != "u64");
    let alias = newtype.map_or(quote!(::std::ffi::c_uint), |newtype| quote!(#newtype));

    let mut next = quote!(0);
    let constants = data.variants.iter().map(|variant| {
        let (attributes, name) = (&variant.attrs, &variant.ident);
        let mut value = match &variant.discriminant {
            Some((_, value)) => quote!(#value),
            None => next.clone(),
        };
        if let Some(newtype) = newtype {
            value = quote!(#newtype(#value));
        }
        next = quote!(#name + 1);
        quote!(#(#attributes)* pub const #name: #constant_type = #value;)
    });
    let attributes = item.attrs.iter().filter(|a| !a.path().is_ident("repr"));
    quote!(#(#attributes)* pub type #name = #alias; #(#constants)*).into()
}
