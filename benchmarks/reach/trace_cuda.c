// Loaded through CUDA_INJECTION64_PATH. It appends the name of each kernel launched to the file that
// REACH_TRACE names: once, and once more after the file has been emptied.
#include <cupti.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLOTS (1 << 12)

static int file;
static uint64_t told[SLOTS];

static void CUPTIAPI on_launch(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    const CUpti_CallbackData *call = data;
    if (call->callbackSite != CUPTI_API_ENTER || !call->symbolName) return;
    if (lseek(file, 0, SEEK_END) == 0) memset(told, 0, sizeof told);
    uint64_t hash = 1;
    for (const char *letter = call->symbolName; *letter; letter++) hash = hash * 1099511628211u + *letter;
    if (told[hash % SLOTS] != hash) dprintf(file, "%s\n", call->symbolName);
    told[hash % SLOTS] = hash;
}

int InitializeInjection(void) {
    const CUpti_CallbackId launches[] = {
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,          CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz,
    };
    CUpti_SubscriberHandle subscriber;
    file = open(getenv("REACH_TRACE"), O_WRONLY | O_APPEND);
    cuptiSubscribe(&subscriber, on_launch, NULL);
    for (size_t i = 0; i < sizeof launches / sizeof *launches; i++) {
        cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, launches[i]);
    }
    return 1;
}
