/* Stands in for the CUDA runtime's launch functions in one extension, and lets Python see each launch.
 *
 * It is C, since an interrupt may be raised before a Python callback's first line, and since a thread
 * that Python does not know must not wait for the GIL. It needs no header, so no package of them. */

typedef struct { unsigned x, y, z; } dim3;
typedef struct { dim3 grid, block; unsigned long shared; void *stream, *attributes; unsigned count; } Config;
typedef struct { Config config; void *kernel, **arguments; int entry, is_stub, is_made, status; } Launch;

int PyGILState_Ensure(void), Py_IsInitialized(void), Py_AddPendingCall(int (*)(void *), void *);
int Py_MakePendingCalls(void), PyObject_IsTrue(void *), PyErr_ExceptionMatches(void *), dladdr(void *, void *);
void *PyGILState_GetThisThreadState(void), *PyObject_CallMethod(void *, const char *, const char *, ...);
void PyGILState_Release(int), Py_DecRef(void *), PyErr_SetInterrupt(void), PyErr_WriteUnraisable(void *);
void PyErr_Fetch(void **, void **, void **), PyErr_NormalizeException(void **, void **, void **);
void PyErr_Restore(void *, void *, void *), PyErr_Clear(void);
extern void *PyExc_KeyboardInterrupt;

/* The runtime's own functions, in the order of redirection.py. The last two take a Config. */
void *originals[8], *handler;
static int is_due; /* An error waits for the main thread. */
static __thread int is_in_python;

int make(Launch *launch) {
    Config *c = &launch->config;
    void *original = originals[launch->entry];
    launch->is_made = 1;
    if (launch->entry >= 6)
        return launch->status = ((int (*)(Config *, void *, void **))original)(c, launch->kernel, launch->arguments);
    return launch->status = ((int (*)(void *, dim3, dim3, void **, unsigned long, void *))original)(
        launch->kernel, c->grid, c->block, launch->arguments, c->shared, c->stream);
}

/* Launches another function through the driver. No interrupt can come between that and `is_made`. */
int make_with(Launch *launch, void *call, void *function, void *stream) {
    typedef unsigned u;
    Config c = launch->config;
    c.stream = stream; /* Its layout is a CUlaunchConfig's too. */
    int status = launch->entry >= 6
        ? ((int (*)(Config *, void *, void **, void *))call)(&c, function, launch->arguments, 0)
        : ((int (*)(void *, u, u, u, u, u, u, u, void *, void **, void *))call)(
            function, c.grid.x, c.grid.y, c.grid.z, c.block.x, c.block.y, c.block.z, c.shared, stream,
            launch->arguments, 0);
    launch->is_made = !status;
    return status;
}

static int raise_when_due(void *unused) {
    if (is_in_python || !is_due) return 0; /* A later launch of the same call will ask again. */
    is_due = 0;
    void *result = PyObject_CallMethod(handler, "raise_on_main_thread", 0);
    Py_DecRef(result);
    return result ? 0 : -1;
}

static void hold_error(Launch *launch) {
    void *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    void *result = PyObject_CallMethod(handler, "hold", "Ol", error, (long)launch);
    if (result) {
        is_due |= PyObject_IsTrue(result);
    } else if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        PyErr_SetInterrupt();
    } else {
        PyErr_WriteUnraisable(handler);
    }
    Py_DecRef(result), Py_DecRef(type), Py_DecRef(error), Py_DecRef(traceback);
}

static int see(Launch launch) {
    if (!is_in_python && Py_IsInitialized() && PyGILState_GetThisThreadState()) {
        void *place[4], *type, *error, *traceback;
        launch.is_stub = dladdr(launch.kernel, place) != 0; /* Otherwise it is a CUkernel. */
        int state = PyGILState_Ensure();
        PyErr_Fetch(&type, &error, &traceback);
        is_in_python = 1;
        if (Py_MakePendingCalls() < 0) hold_error(0); /* An older error, which is not this launch's. */
        void *result = PyObject_CallMethod(handler, "see", "l", (long)&launch);
        if (result) Py_DecRef(result);
        else hold_error(&launch);
        is_in_python = 0;
        if (is_due) Py_AddPendingCall(raise_when_due, 0);
        PyErr_Restore(type, error, traceback);
        PyGILState_Release(state);
    }
    return launch.is_made ? launch.status : make(&launch);
}

#define WITH_SIZES(n) \
    int entry##n(void *kernel, dim3 grid, dim3 block, void **arguments, unsigned long shared, void *stream) { \
        return see((Launch){{grid, block, shared, stream}, kernel, arguments, n}); \
    }
#define WITH_A_CONFIG(n) \
    int entry##n(Config *config, void *kernel, void **arguments) { \
        if (!config) return ((int (*)(Config *, void *, void **))originals[n])(config, kernel, arguments); \
        return see((Launch){*config, kernel, arguments, n}); \
    }
WITH_SIZES(0) WITH_SIZES(1) WITH_SIZES(2) WITH_SIZES(3) WITH_SIZES(4) WITH_SIZES(5)
WITH_A_CONFIG(6) WITH_A_CONFIG(7)
