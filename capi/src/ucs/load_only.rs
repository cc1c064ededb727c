//! Symbols that exist only so that UCC's library loads.
//!
//! conda-forge's Open MPI 5 links libucc, which binds all its imports at load time, although
//! Open MPI leaves UCC off by default. If it is turned on, UCC fails to read its settings and
//! Open MPI uses its own collectives. No header declares these.

use std::panic::catch_unwind;

use crate::types::*;

#[cold]
fn refuse(call: &str) {
    let _ = catch_unwind(|| {
        ucs::error!("{call}: rucx does not provide this call, so UCC cannot run on it")
    });
}

/// The functions ignore their arguments, which the C calling convention allows.
macro_rules! load_only {
    (fn() -> $type:ty = $value:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            refuse(stringify!($name));
            $value
        }
    )*};
    (static $type:ty = $value:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        static $name: $type = $value;
    )*};
}

load_only! {
    fn() -> ucs_status_t = UCS_ERR_UNSUPPORTED;
    ucs_config_clone_allow_list ucs_config_clone_array ucs_config_clone_int
    ucs_config_clone_log_comp ucs_config_clone_string ucs_config_clone_table ucs_config_clone_uint
    ucs_config_clone_ulong ucs_config_parser_fill_opts ucs_config_parser_set_value
    ucs_mpool_hugetlb_malloc ucs_mpool_init ucs_profile_init ucs_str_to_memunits
}

// These return nothing, or zero or NULL for failure.
load_only! {
    fn() -> usize = 0;
    ucs_config_doc_nop ucs_config_help_allow_list ucs_config_help_array ucs_config_help_bitmap
    ucs_config_help_enum ucs_config_help_generic ucs_config_help_table ucs_config_parser_print_opts
    ucs_config_parser_release_opts ucs_config_release_allow_list ucs_config_release_array
    ucs_config_release_nop ucs_config_release_string ucs_config_release_table
    ucs_config_sprintf_allow_list ucs_config_sprintf_array ucs_config_sprintf_bitmap
    ucs_config_sprintf_bool ucs_config_sprintf_enum ucs_config_sprintf_memunits
    ucs_config_sprintf_string ucs_config_sprintf_uint ucs_config_sprintf_ulong
    ucs_config_sprintf_ulunits ucs_config_sscanf_allow_list ucs_config_sscanf_array
    ucs_config_sscanf_bitmap ucs_config_sscanf_bool ucs_config_sscanf_enum
    ucs_config_sscanf_memunits ucs_config_sscanf_string ucs_config_sscanf_table
    ucs_config_sscanf_uint ucs_config_sscanf_ulong ucs_config_sscanf_ulunits ucs_get_system_id
    ucs_memunits_range_str ucs_memunits_to_str ucs_mpool_cleanup ucs_mpool_get
    ucs_mpool_hugetlb_free ucs_mpool_params_reset ucs_mpool_put ucs_profile_cleanup
    ucs_recursive_spinlock_destroy ucs_spinlock_destroy ucs_strncpy_safe
}

// As large as the largest of them in UCX.
load_only! {
    static [usize; 8] = [0; 8];
    ucs_config_array_string ucs_profile_mode_names void_class
}
