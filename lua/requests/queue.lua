-- Gives the steps the queue, and with it the rules of placement. Merely defining those costs Redis
-- more than ending a lease does, so that waits until a step needs them.
--include lib/queue/lease
--export queue, offer

-- What is included here is visible here alone, unless it was included before. So this file comes
-- after everything that the other steps use.
local function define_queue()
--include requests/reserve
  return { reserve = reserve, admit = admit, read_waiter = read_waiter, dequeue = dequeue }
end

local defined

local function queue()
  defined = defined or define_queue()
  return defined
end

-- Offers waiters the room that the backends in `freed` have gained.
local function offer(freed)
  if is_unsettled or has_queue() then
    queue().admit(freed)
  end
end
