// hiprtc, as far as our backend calls it. It builds for the host, whatever the options say.
#include <hip/hiprtc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

struct _hiprtcProgram { std::string source, code, log; };

static std::string contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return std::string(std::istreambuf_iterator<char>(file), {});
}

extern "C" {

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char*, int, const char**, const char**) {
  *program = new _hiprtcProgram{source, "", ""};
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int, const char**) {
  char name[] = "/tmp/hiprtc-XXXXXX";
  if (!mkdtemp(name)) return HIPRTC_ERROR_INTERNAL_ERROR;
  std::string folder = name;
  std::ofstream(folder + "/kernel.cu") << program->source;
  int failed = system(("cd " + folder + " && \"$ROCM_PATH/bin/compile\" kernel.cu -o code 2>log").c_str());
  program->code = contents(folder + "/code"), program->log = contents(folder + "/log");
  std::filesystem::remove_all(folder);
  return failed ? HIPRTC_ERROR_COMPILATION : HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram p, size_t* bytes) { return *bytes = p->code.size(), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetCode(hiprtcProgram p, char* to) { return p->code.copy(to, p->code.size()), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram p, size_t* bytes) { return *bytes = p->log.size(), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetProgramLog(hiprtcProgram p, char* to) { return p->log.copy(to, p->log.size()), HIPRTC_SUCCESS; }

}  // extern "C"
