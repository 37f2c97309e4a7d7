"""Native libraries that pass for NVIDIA's driver as far as listing its GPUs, or that fail on the way."""

import subprocess

_SOURCE = """
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int hang(void) {{ for (;;) sleep(1); }}
int crash(void) {{ return *(volatile int *)0; }}
__attribute__((constructor)) static void load(void) {{ {at_load}; }}

int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}
int cuInit(unsigned flags) {{ return {at_start}; }}
int cuGetErrorString(int code, const char **text) {{ *text = "made-up trouble"; return 0; }}
int cuDeviceGetCount(int *count) {{ *count = {gpus}; return 0; }}
int cuDeviceGet(int *device, int ordinal) {{ *device = ordinal; return 0; }}
int cuDeviceGetName(char *name, int size, int device) {{ strcpy(name, "Tiny GPU"); return 0; }}
int cuDeviceGetAttribute(int *value, int attribute, int device) {{
  *value = attribute == 75 ? {capability} / 10 : attribute == 76 ? {capability} % 10 : 1 << 20;
  return 0;
}}
"""


def compile_driver(path, compiler="cc", **behaviour):
    """`at_load` and `at_start` are C: an error code, "crash()" or "hang()"."""
    usual = {"version": 12080, "at_load": 0, "at_start": 0, "gpus": 1, "capability": 86}
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-o", path, "-"]
    subprocess.run(command, input=_SOURCE.format(**usual | behaviour), text=True, check=True)
    return path
