//! The names of well-known model-specific registers, and of their bits.

use std::borrow::Cow;

use crate::flags::flag_names;

/// Consecutive registers: the first one's number, and the names with spaces between them.
const RUNS: &[(u32, &str)] = &[
    (0x10, "IA32_TSC"),
    (0x17, "IA32_PLATFORM_ID"),
    (0x1b, "IA32_APIC_BASE"),
    (0x34, "SMI_COUNT"),
    (0x3a, "IA32_FEATURE_CONTROL IA32_TSC_ADJUST"),
    (0x48, "IA32_SPEC_CTRL IA32_PRED_CMD"),
    (0x79, "IA32_UCODE_WRITE"),
    (0x8b, "IA32_UCODE_REV"),
    (0xce, "PLATFORM_INFO"),
    (0xe1, "IA32_UMWAIT_CONTROL PKG_CST_CONFIG_CONTROL"),
    (0xe7, "IA32_MPERF IA32_APERF"),
    (0xfe, "IA32_MTRRCAP"),
    (0x10a, "IA32_ARCH_CAPABILITIES IA32_FLUSH_CMD"),
    (0x122, "IA32_TSX_CTRL IA32_MCU_OPT_CTRL"),
    (0x140, "MISC_FEATURES_ENABLES"),
    (0x174, "IA32_SYSENTER_CS IA32_SYSENTER_ESP IA32_SYSENTER_EIP"),
    (0x179, "IA32_MCG_CAP IA32_MCG_STATUS IA32_MCG_CTL"),
    (0x198, "IA32_PERF_STATUS IA32_PERF_CTL IA32_THERM_CONTROL IA32_THERM_INTERRUPT IA32_THERM_STATUS"),
    (0x1a0, "IA32_MISC_ENABLE"),
    (0x1a2, "TEMPERATURE_TARGET"),
    (0x1a6, "OFFCORE_RSP_0 OFFCORE_RSP_1"),
    (0x1ad, "TURBO_RATIO_LIMIT"),
    (0x1b0, "IA32_ENERGY_PERF_BIAS IA32_PACKAGE_THERM_STATUS IA32_PACKAGE_THERM_INTERRUPT"),
    (0x1c4, "IA32_XFD IA32_XFD_ERR"),
    (0x1c8, "LBR_SELECT LBR_TOS"),
    (0x1d9, "IA32_DEBUGCTL"),
    (0x1fc, "POWER_CTL"),
    (0x277, "IA32_PAT"),
    (0x2ff, "IA32_MTRR_DEF_TYPE"),
    (0x345, "IA32_PERF_CAPABILITIES"),
    (0x38d, "IA32_FIXED_CTR_CTRL IA32_PERF_GLOBAL_STATUS IA32_PERF_GLOBAL_CTRL IA32_PERF_GLOBAL_OVF_CTRL"),
    (0x3f1, "IA32_PEBS_ENABLE"),
    (0x480, "IA32_VMX_BASIC IA32_VMX_PINBASED_CTLS IA32_VMX_PROCBASED_CTLS IA32_VMX_EXIT_CTLS"),
    (0x484, "IA32_VMX_ENTRY_CTLS IA32_VMX_MISC"),
    (0x560, "IA32_RTIT_OUTPUT_BASE IA32_RTIT_OUTPUT_MASK"),
    (0x570, "IA32_RTIT_CTL IA32_RTIT_STATUS IA32_RTIT_CR3_MATCH"),
    (0x580, "IA32_RTIT_ADDR0_A IA32_RTIT_ADDR0_B IA32_RTIT_ADDR1_A IA32_RTIT_ADDR1_B"),
    (0x600, "IA32_DS_AREA"),
    (0x606, "RAPL_POWER_UNIT"),
    (0x610, "PKG_POWER_LIMIT PKG_ENERGY_STATUS"),
    (0x619, "DRAM_ENERGY_STATUS"),
    (0x639, "PP0_ENERGY_STATUS"),
    (0x6a0, "IA32_U_CET"),
    (0x6a2, "IA32_S_CET"),
    (0x6a4, "IA32_PL0_SSP IA32_PL1_SSP IA32_PL2_SSP IA32_PL3_SSP"),
    (0x6e0, "IA32_TSC_DEADLINE IA32_PKRS"),
    (0x770, "IA32_PM_ENABLE IA32_HWP_CAPABILITIES IA32_HWP_REQUEST_PKG IA32_HWP_INTERRUPT IA32_HWP_REQUEST"),
    (0x777, "IA32_HWP_STATUS"),
    (0x802, "X2APIC_ID X2APIC_VERSION"),
    (0x808, "X2APIC_TPR"),
    (0x80a, "X2APIC_PPR X2APIC_EOI"),
    (0x80d, "X2APIC_LDR"),
    (0x80f, "X2APIC_SIVR"),
    (0x828, "X2APIC_ESR"),
    (0x82f, "X2APIC_LVT_CMCI X2APIC_ICR"),
    (0x832, "X2APIC_LVT_TIMER X2APIC_LVT_THERMAL X2APIC_LVT_PMI X2APIC_LVT_LINT0 X2APIC_LVT_LINT1"),
    (0x837, "X2APIC_LVT_ERROR X2APIC_INIT_COUNT X2APIC_CUR_COUNT"),
    (0x83e, "X2APIC_DIV_CONF X2APIC_SELF_IPI"),
    (0xc8f, "IA32_PQR_ASSOC"),
    (0xd93, "IA32_PASID"),
    (0xda0, "IA32_XSS"),
    (0x4b56_4d00, "KVM_WALL_CLOCK_NEW KVM_SYSTEM_TIME_NEW KVM_ASYNC_PF_EN KVM_STEAL_TIME KVM_PV_EOI_EN"),
    (0xc000_0080, "IA32_EFER IA32_STAR IA32_LSTAR IA32_CSTAR IA32_FMASK"),
    (0xc000_0100, "FS_BASE GS_BASE KERNEL_GS_BASE IA32_TSC_AUX"),
    (0xc001_0010, "AMD_SYSCFG"),
    (0xc001_0015, "AMD_HWCR"),
    (0xc001_011f, "AMD_VIRT_SPEC_CTRL"),
    (0xc001_1020, "AMD_LS_CFG"),
    (0xc001_1029, "AMD_DE_CFG"),
];

/// Registers whose names differ only in a number, which counts from 0.
struct Series {
    first: u32,
    /// The distance from one register to the next.
    step: u32,
    count: u32,
    /// The name, with # for the number.
    name: &'static str,
}

const SERIES: &[Series] = &[
    Series { first: 0xc1, step: 1, count: 8, name: "IA32_PMC#" },
    Series { first: 0x186, step: 1, count: 8, name: "IA32_PERFEVTSEL#" },
    Series { first: 0x200, step: 2, count: 10, name: "IA32_MTRR_PHYSBASE#" },
    Series { first: 0x201, step: 2, count: 10, name: "IA32_MTRR_PHYSMASK#" },
    Series { first: 0x309, step: 1, count: 4, name: "IA32_FIXED_CTR#" },
    Series { first: 0x400, step: 4, count: 32, name: "IA32_MC#_CTL" },
    Series { first: 0x401, step: 4, count: 32, name: "IA32_MC#_STATUS" },
    Series { first: 0x402, step: 4, count: 32, name: "IA32_MC#_ADDR" },
    Series { first: 0x403, step: 4, count: 32, name: "IA32_MC#_MISC" },
    Series { first: 0x4c1, step: 1, count: 8, name: "IA32_A_PMC#" },
];

/// Linux's names, where they differ from Intel's. They are accepted, and not shown.
const ALIASES: [(&str, u32); 6] = [
    ("IA32_APICBASE", 0x1b),
    ("IA32_FEAT_CTL", 0x3a),
    ("IA32_DEBUGCTLMSR", 0x1d9),
    ("IA32_CR_PAT", 0x277),
    ("CORE_PERF_GLOBAL_CTRL", 0x38f),
    ("SYSCALL_MASK", 0xc000_0084),
];

/// The names of bits from 0 on, with - for none.
const BITS: &[(u32, &str)] = &[
    (0x1b, "- - - - - - - - BSP - EXTD EN"),
    (0x3a, "LOCK VMX_IN_SMX VMX_OUTSIDE_SMX"),
    (0x48, "IBRS STIBP SSBD IPRED_DIS_U IPRED_DIS_S RRSBA_DIS_U RRSBA_DIS_S PSFD DDPD_U - BHI_DIS_S"),
    (0x49, "IBPB - - - - - - SBPB"),
    (0x10a, "RDCL_NO IBRS_ALL RSBA SKIP_L1DFL_VMENTRY SSB_NO MDS_NO IF_PSCHANGE_MC_NO TSX_CTRL TAA_NO"),
    (0x10b, "L1D_FLUSH"),
    (0x122, "RTM_DISABLE TSX_CPUID_CLEAR"),
    (0x140, "CPUID_FAULT RING3_MWAIT"),
    (0x17a, "RIPV EIPV MCIP LMCE_S"),
    (
        0x1d9,
        "LBR BTF BUS_LOCK_DETECT - - - TR BTS BTINT BTS_OFF_OS BTS_OFF_USR FREEZE_LBRS_ON_PMI FREEZE_PERFMON_ON_PMI",
    ),
    (
        0x570,
        "TRACE_EN CYC_EN OS USER PWR_EVT_EN FUP_ON_PTW FABRIC_EN CR3_FILTER TOPA MTC_EN TSC_EN DIS_RETC PTW_EN BRANCH_EN",
    ),
    (0x571, "FILTER_EN CONTEXT_EN TRIGGER_EN - ERROR STOPPED"),
    (0x6a0, "SH_STK_EN WR_SHSTK_EN ENDBR_EN LEG_IW_EN NO_TRACK_EN SUPPRESS_DIS"),
    (0x6a2, "SH_STK_EN WR_SHSTK_EN ENDBR_EN LEG_IW_EN NO_TRACK_EN SUPPRESS_DIS"),
    (0xc000_0080, "SCE - - - - - - - LME - LMA NXE SVME LMSLE FFXSR TCE"),
    (0xc000_0084, "CF - PF - AF - ZF SF TF IF DF OF - - NT - RF VM AC VIF VIP ID"),
];

/// Every name with its number. Where a register has two names, the one to show comes first.
pub(crate) fn all() -> impl Iterator<Item = (Cow<'static, str>, u32)> {
    let runs = RUNS.iter().flat_map(|&(first, names)| names.split(' ').zip(first..));
    let series = SERIES.iter().flat_map(|&Series { first, step, count, name }| {
        (0..count).map(move |index| (name.replace('#', &index.to_string()).into(), first + step * index))
    });
    runs.chain(ALIASES).map(|(name, number)| (name.into(), number)).chain(series)
}

pub(crate) fn name(number: u32) -> Option<Cow<'static, str>> {
    all().find(|it| it.1 == number).map(|it| it.0)
}

/// A name without the prefixes that some write and others do not.
pub(crate) fn short_name(name: &str) -> &str {
    name.trim_start_matches("MSR_").trim_start_matches("IA32_")
}

/// The bits that are set in the value of a register, if we know their names.
pub(crate) fn bit_names(register: u32, value: u64) -> Option<String> {
    let names = BITS.iter().find(|it| it.0 == register)?.1.split(' ').enumerate();
    flag_names(value, names.filter(|(_, name)| *name != "-").map(|(bit, name)| (name, 1 << bit)))
}
