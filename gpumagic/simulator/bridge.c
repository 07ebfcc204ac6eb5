/* Runs Python functions as if they were native code: unseen by tracers, and not interruptible. */
#include <Python.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static PyObject *signals, *recorder;
static int interrupted;
static PyObject *held[3]; /* An exception that a handler raised just as a call began. */

static PyObject *record(PyObject *self, PyObject *args) {
    interrupted = 1;
    Py_RETURN_NONE;
}

static int raise_held(void *unused) {
    if (!held[0]) return 0;
    PyErr_Restore(held[0], held[1], held[2]);
    held[0] = NULL;
    return -1;
}

static void hold(void) { PyErr_Fetch(&held[0], &held[1], &held[2]); }

/* Masking SIGINT would not do: another thread would receive it on this one's behalf. */
static void set_handler(PyObject *handler) {
    PyObject *previous = PyObject_CallMethod(signals, "signal", "iO", SIGINT, handler);
    if (previous) {
        Py_DECREF(previous);
        return;
    }
    /* A pending signal's handler raised, before or after the change. */
    hold();
    previous = PyObject_CallMethod(signals, "signal", "iO", SIGINT, handler);
    if (!previous) hold();
    Py_XDECREF(previous);
}

/* Returns the handler to put back, or NULL if there is nothing to defer. */
static PyObject *defer_interrupts(void) {
    static PyMethodDef recording = {"record", record, METH_VARARGS};
    if (syscall(SYS_gettid) != getpid()) return NULL;
    if (!signals) {
        signals = PyImport_ImportModule("_signal");
        recorder = PyCFunction_New(&recording, NULL);
    }
    PyObject *handler = PyObject_CallMethod(signals, "getsignal", "i", SIGINT);
    if (handler == recorder || !PyCallable_Check(handler)) {
        Py_XDECREF(handler);
        return NULL;
    }
    set_handler(recorder);
    if (Py_MakePendingCalls() < 0) hold();
    return handler;
}

static void deliver_interrupts(PyObject *handler) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    set_handler(handler);
    Py_DECREF(handler);
    if (held[0]) Py_AddPendingCall(raise_held, NULL);
    if (interrupted) PyErr_SetInterrupt();
    interrupted = 0;
    PyErr_Restore(type, value, traceback);
}

static PyObject *call_shielded(PyObject *function, PyObject *args, PyObject *kwargs) {
    if (!Py_IsInitialized()) Py_RETURN_NONE; /* Destructors call in while Python shuts down. */
    PyThreadState *thread = PyThreadState_Get();
    PyThreadState_EnterTracing(thread);
    PyObject *handler = defer_interrupts();
    PyObject *result = PyObject_Call(function, args, kwargs);
    if (handler) deliver_interrupts(handler);
    PyThreadState_LeaveTracing(thread);
    return result;
}

PyObject *shield(PyObject *function) {
    static PyMethodDef calling = {"call", (PyCFunction)call_shielded, METH_VARARGS | METH_KEYWORDS};
    return PyCFunction_New(&calling, function);
}

/* Where every exported function leads, from any thread, with or without the GIL. */
long enter(PyObject *function, unsigned long *words, int count) {
    if (!Py_IsInitialized()) return 0;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *type, *value, *traceback, *args = PyTuple_New(count);
    PyErr_Fetch(&type, &value, &traceback);
    for (int i = 0; i < count; i++) PyTuple_SET_ITEM(args, i, PyLong_FromUnsignedLong(words[i]));
    PyObject *result = call_shielded(function, args, NULL);
    long status = result ? PyLong_AsLong(result) : 999;
    if (PyErr_Occurred()) PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    Py_DECREF(args);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(state);
    return status;
}
