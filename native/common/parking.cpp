// Before 3.14, CPython ends a daemon thread that asks for the GIL while the interpreter exits. With
// glibc that unwinds the thread's stack, and our destructors would then touch Python objects
// without the GIL, which crashes the process. So the linker sends all unwinding of our frames
// through here, and such a thread sleeps until the process ends, as it does in later versions.
#include <unistd.h>
#include <unwind.h>

using Personality = _Unwind_Reason_Code(int, _Unwind_Action, _Unwind_Exception_Class, _Unwind_Exception*, _Unwind_Context*);

extern "C" Personality __real___gxx_personality_v0;

extern "C" _Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions, _Unwind_Exception_Class kind,
                                                           _Unwind_Exception* exception, _Unwind_Context* context) {
  while (actions & _UA_FORCE_UNWIND) pause();
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
