// A pool of threads. It has nothing to do with tracing.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

class Pool {
public:
    explicit Pool(int size) {
        while (size-- > 0) threads_.emplace_back([this] { work(); });
    }

    ~Pool() {
        for (size_t n = 0; n < threads_.size(); n++) push({});
        for (std::thread &thread : threads_) thread.join();
    }

    std::future<void> submit(std::function<void()> function) {
        std::packaged_task<void()> task(std::move(function));
        std::future<void> done = task.get_future();
        push(std::move(task));
        return done;
    }

private:
    void push(std::packaged_task<void()> task) {
        std::lock_guard lock(mutex_);
        tasks_.push_back(std::move(task));
        changed_.notify_one();
    }

    void work() {
        for (;;) {
            std::unique_lock lock(mutex_);
            changed_.wait(lock, [this] { return !tasks_.empty(); });
            std::packaged_task<void()> task = std::move(tasks_.front());
            tasks_.pop_front();
            lock.unlock();
            if (!task.valid()) return;
            task();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::packaged_task<void()>> tasks_;
    std::vector<std::thread> threads_;
};
