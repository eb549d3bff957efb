// A reimplementation of the common C++ .wts reader: one formatted extraction per value.
// Prints the seconds that reading took, and the sum of all the words.
#include <chrono>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <string>

struct Tensor {
  std::unique_ptr<uint32_t[]> words;
  size_t length;
};

int main(int, char** argv) {
  const auto start = std::chrono::steady_clock::now();
  std::ifstream file(argv[1]);
  std::map<std::string, Tensor> tensors;
  size_t remaining = 0;
  for (file >> remaining; remaining; remaining--) {
    std::string name;
    size_t length = 0;
    file >> name >> std::dec >> length >> std::hex;
    Tensor& tensor = tensors[name] = {std::unique_ptr<uint32_t[]>(new uint32_t[length]), length};
    for (size_t i = 0; i < length; i++) file >> tensor.words[i];
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  uint64_t sum = 0;
  for (const auto& [name, tensor] : tensors) {
    for (size_t i = 0; i < tensor.length; i++) sum += tensor.words[i];
  }
  std::cout << elapsed.count() << ' ' << sum << '\n';
}
