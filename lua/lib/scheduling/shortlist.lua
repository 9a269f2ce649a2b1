-- The backends that are worth scoring, so that the work does not grow with the fleet.
--
-- `fleet` is how the rules read the state:
--   backend(address)            the backend; one that is unknown has no state
--   range(pool, first, count)   a page of its members by pool_score, from rank 0: a flat list of
--                               addresses and those scores, which may be text
--   count(pool, floor)          how many of them have this pool_score
--   turn(pool)                  the counter by which its ties rotate
--include lib/scheduling/load
--export visit_shortlist

-- How many members of each pool share the lowest pool_score, how many in all, and that score.
local function count_ties(fleet, pools, pages, size)
  local lowest, counts, total = FULL, {}, 0
  for i = 1, #pages do
    lowest = math.min(lowest, tonumber(pages[i][2]) or FULL)
  end
  for i = 1, #pages do
    local page, count = pages[i], 0
    if lowest < FULL and tonumber(page[2]) == lowest then
      repeat
        count = count + 1
      until page[2 * count + 2] ~= page[2]
    end
    counts[i] = count == size and fleet.count(pools[i], lowest) or count
    total = total + counts[i]
  end
  return counts, total, lowest
end

-- Calls visit(address, floor, turn) for the best `size` of each pool. `floor` is the pool_score, and
-- `visit` returns whether another with that floor could still win.
-- Ties begin with the one whose turn it is, and each comes with the turn that it would take. Each
-- pool has its own counter: a shared one would always pair the same prefiller and decoder.
-- Returns whether the pools may have others that could win.
local function visit_shortlist(fleet, pools, size, visit)
  local pages, has_more = {}, false
  for i = 1, #pools do
    pages[i] = fleet.range(pools[i], 0, size)
  end
  local counts, total, lowest = count_ties(fleet, pools, pages, size)
  local last_turn = total > 1 and fleet.turn(pools[1])
  for step = 1, last_turn and math.min(total, size) or 0 do
    local i, rank = 1, (last_turn + step) % total
    while rank >= counts[i] do
      i, rank = i + 1, rank - counts[i]
    end
    if not visit(pages[i][2 * rank + 1] or fleet.range(pools[i], rank, 1)[1], lowest, last_turn + step) then
      return false
    end
  end
  for i = 1, #pages do
    local page, may_go_on = pages[i], true
    local at = last_turn and 2 * counts[i] + 1 or 1
    while may_go_on and page[at] do
      may_go_on, at = visit(page[at], tonumber(page[at + 1])), at + 2
    end
    has_more = has_more or (may_go_on and #page == 2 * size)
  end
  return has_more or total > size
end
