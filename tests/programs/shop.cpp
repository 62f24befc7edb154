// Holds memory through the standard library's containers: shop [ORDERS]
//
// Tests find the lines marked `site:` by their text.
#include <cstdlib>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace shop {

template <class T> struct Cache {
    std::unordered_map<int, std::vector<T>> rows;
    void put(int key) { rows[key].resize(500); }  // site: rows
};

struct Order {
    std::string name;
    char details[200];
};

std::shared_ptr<Order> take(int number) {
    auto order = std::make_shared<Order>();  // site: orders
    order->name.assign(100 + number % 50, 'x');  // site: names
    return order;
}

}  // namespace shop

int main(int count, char **arguments) {
    int orders = count > 1 ? std::atoi(arguments[1]) : 20000;
    auto *cache = new shop::Cache<double>;
    for (int key = 0; key < orders / 10; key++) cache->put(key);
    std::vector<std::shared_ptr<shop::Order>> book(orders);
    for (int number = 0; number < orders; number++) book[number] = shop::take(number);
}
